// Bench measures the library beside its rivals and prints the ratios.
//
//	go -C integration run ./bench [-rounds 5] [-rows REGEXP] [-rivals REGEXP]
//
// Each measurement has a process of its own, so that no contender pays for
// another's heap or goroutines. Rounds interleave the contenders, and the
// medians are printed. Servers are private ones, started on loopback.
package main

import (
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

// A row is one piece of work. Less is better in every unit.
type row struct {
	name, unit string
	target     float64 // for the best rival's figure over ours; 0 if there is none
	server     func() (*servers.Server, error)
	contenders []contender // ours first
}

type contender struct {
	name    string
	measure func() float64
}

var (
	rounds    = flag.Int("rounds", 5, "measurements of each contender")
	rowNames  = flag.String("rows", "", "run only the rows that match")
	rivals    = flag.String("rivals", "", "run only the rivals that match")
	profile   = flag.String("cpuprofile", "", "write a profile of our last measurement to this file")
	only      = flag.String("child", "", "internal: measure this row and contender")
	serverURL = flag.String("url", "", "internal: the row's server, or a directory")
)

func main() {
	flag.Parse()
	log.SetFlags(0)
	rows := slices.Concat(memoryRows(), wideRows(), serverRows())
	if *only != "" {
		var r, c int
		must(fmt.Sscan(*only, &r, &c))
		if *profile != "" && c == 0 {
			check(pprof.StartCPUProfile(must(os.Create(*profile))))
			defer pprof.StopCPUProfile()
		}
		fmt.Print(rows[r].contenders[c].measure())
		return
	}
	fmt.Printf("%s %s/%s, %d cores, medians of %d\n\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), *rounds)
	fmt.Println("| Work | Ours | Best rival | Ratio | Target | Other rivals |\n|---|---|---|---|---|---|")
	wanted := must(regexp.Compile(*rowNames))
	for i, r := range rows {
		if wanted.MatchString(r.name) {
			r.print(r.run(i))
		}
	}
}

type result struct {
	name   string
	median float64
}

// run returns our result, and then the rivals' from best to worst.
func (r row) run(index int) (results []result) {
	url := must(os.MkdirTemp("", "bench")) // for SQLite
	defer os.RemoveAll(url)
	if r.server != nil {
		server := must(r.server())
		defer func() { check(server.Close()) }()
		url = server.URL
	}
	wanted := must(regexp.Compile(*rivals))
	figures := make([][]float64, len(r.contenders))
	for range *rounds {
		for i, c := range r.contenders {
			if i == 0 || wanted.MatchString(c.name) {
				child := exec.Command(must(os.Executable()), "-child", fmt.Sprint(index, i), "-url", url, "-cpuprofile", *profile)
				child.Stderr = os.Stderr
				figures[i] = append(figures[i], must(strconv.ParseFloat(string(must(child.Output())), 64)))
			}
		}
	}
	for i, f := range figures {
		if len(f) > 0 {
			results = append(results, result{r.contenders[i].name, median(f)})
		}
	}
	slices.SortFunc(results[1:], func(a, b result) int { return int(math.Copysign(1, a.median-b.median)) })
	return results
}

func median(figures []float64) float64 {
	slices.Sort(figures)
	return figures[len(figures)/2]
}

func (r row) print(results []result) {
	digits := func(f float64) string {
		return strconv.FormatFloat(f, 'f', min(2, max(0, 2-int(math.Floor(math.Log10(f))))), 64)
	}
	cells := []string{r.name, digits(results[0].median) + " " + r.unit, "", "", "", ""}
	var others []string
	for _, rival := range results[1:] {
		others = append(others, rival.name+" "+digits(rival.median))
	}
	if len(others) > 0 {
		ratio := results[1].median / results[0].median
		cells[2], cells[3], cells[5] = others[0], fmt.Sprintf("%.2f×", ratio), strings.Join(others[1:], ", ")
		if r.target > 0 {
			cells[4] = fmt.Sprintf("%.3g×", r.target)
		}
		if ratio < r.target {
			cells[4] += ", missed"
		}
	}
	fmt.Println("|", strings.Join(cells, " | "), "|")
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
