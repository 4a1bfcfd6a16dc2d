package main

import (
	"regexp"
	"strings"
	"testing"
)

// Each copy of the order that times out may get to try.
const totals = `4 ran, 3 skipped, [12] retried, 0 dropped, `

func TestFiles(t *testing.T) {
	created := `{"job":"urn:shop:orders:created",`
	windows := strings.ReplaceAll(sample, "\n", "\r\n")
	for name, c := range map[string]struct {
		file, want string
		fails      bool
	}{
		"sample":           {sample, totals + `0 bad lines; balance 5549 cents`, false},
		"CRLF and BOM":     {"\ufeff" + windows, totals + `0 bad lines; balance 5549 cents`, false},
		"names as in .NET": {strings.NewReplacer(`"meta"`, `"Meta"`, `"id"`, `"Id"`).Replace(sample), totals + `0 bad`, false},
		"array":            {"[\n" + sample + "]", `line 1: bad: .* a line of its own`, true},
		"two ids":          {created + `"meta":{"id":"a","ID":"b"}}`, `line 1: bad: .* given once`, true},
		"unset UUIDs":      {strings.Repeat(created+`"data":{"cents":1},"meta":{"id":"00000000-0000-0000-0000-000000000000"}}`+"\n", 2), `2 ran.* 2 cents`, false},
		"blank lines":      {"\n \n" + strings.TrimSpace(strings.ReplaceAll(sample, "\n", "\n\t\n")), totals + `0 bad`, false},
		"long line":        {strings.Replace(sample, "t-2", strings.Repeat("x", 3<<20), 1), totals + `0 bad`, false},
		"empty":            {"", `^0 ran`, false},
		"bad line":         {"\n{oops\n" + sample, `(?s)line 2: bad: not one JSON.*` + totals + `1 bad`, true},
		"unknown job":      {`{"job":"x"}`, `line 1: bad: no handler for the job "x"`, true},
		"UTF-16":           {"\xff\xfe" + strings.Join(strings.Split(windows, ""), "\x00") + "\x00", `(?s)^line 1: bad: .*save the file as UTF-8.*\n0 ran`, true},
		"broken id":        {created + `"meta":{"id":"\ud800"}}`, `line 1: bad: .* valid Unicode`, true},
		"no ids":           {strings.Repeat(created+`"data":{"cents":1}}`+"\n", 2), `2 ran.* 2 cents`, false},
		"out of attempts":  {created + `"data":{"timeouts":3}}`, `0 ran, 0 skipped, 2 retried, 1 dropped`, true},
	} {
		t.Run(name, func(t *testing.T) {
			var out strings.Builder
			err := run(t.Context(), strings.NewReader(c.file), &out)
			if (err != nil) != c.fails || !regexp.MustCompile(c.want).MatchString(out.String()) {
				t.Errorf("returned %v and printed:\n%s", err, out.String())
			}
		})
	}
}
