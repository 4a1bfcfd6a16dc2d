package idempotency_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// The docs quote code that is compiled, and link to files that exist.
func TestDocs(t *testing.T) {
	if _, err := os.Stat("integration"); err != nil {
		t.Skip("the docs quote the integration module, which a module zip leaves out")
	}
	squeeze := func(s string) string { return strings.Join(strings.Fields(s), " ") }
	var code strings.Builder
	pages := map[string]string{}
	wantIs(t, filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		if ext := filepath.Ext(path); ext == ".go" || ext == ".md" {
			var text []byte
			if text, err = os.ReadFile(path); ext == ".md" {
				pages[path] = string(text)
			} else {
				code.WriteString(squeeze(string(text)))
			}
		}
		return err
	}), nil)
	snippet, link := regexp.MustCompile("(?s)```go\r?\n(.*?)```"), regexp.MustCompile(`\]\(([^):#]+)[)#]`)
	wantEqual(t, "the README has code", snippet.MatchString(pages["README.md"]), true)
	for path, text := range pages {
		for _, m := range snippet.FindAllStringSubmatch(text, -1) {
			if !strings.Contains(code.String(), squeeze(m[1])) {
				t.Errorf("%s has code that no Go file has:\n%s", path, m[1])
			}
		}
		for _, m := range link.FindAllStringSubmatch(snippet.ReplaceAllString(text, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(path), m[1]))
			wantIs(t, err, nil)
		}
	}
}
