// Bench measures the library beside its rivals and prints the ratios.
//
//	go -C integration run ./bench [-rounds 5] [-rows REGEXP] [-rivals REGEXP]
//
// The tables are distance, transactions, loopback and memory. -rows is matched
// against "table: row", so -rows distance picks a table, and
// -rows 'distance: Redis, 6 ' one row.
//
// Each measurement has a process of its own, so that no contender pays for
// another's heap or goroutines, or for the proxy. Rounds interleave the
// contenders, and the medians are printed. Servers are private ones, started
// on loopback.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"time"

	"github.com/idempotency/idempotency/integration/internal/servers"
)

type table struct {
	name     string
	delay    time.Duration // each way, between a contender and its server
	contests []contest
}

// A contest is one piece of work: a row for each of our ways to do it, and the
// rivals that those rows share. Less is better in every unit.
type contest struct {
	unit   string
	server func(...string) (*servers.Server, error) // nil if it needs none
	rows   []row
	rivals []contender
}

type row struct {
	name    string
	aim     aim
	measure func() float64
}

type contender struct {
	name    string
	measure func() float64
}

var (
	rounds     = flag.Int("rounds", 5, "measurements of each contender")
	rowNames   = flag.String("rows", "", `run only the rows whose "table: row" matches; the tables are distance, transactions, loopback and memory`)
	rivalNames = flag.String("rivals", "", "run only the rivals that match")
	profile    = flag.String("cpuprofile", "", "write a profile of our last measurement to this file")
	child      = flag.String("child", "", "internal: measure this table, contest and contender")
	serverURL  = flag.String("url", "", "internal: the contest's server, or a directory")
)

func main() {
	flag.Parse()
	log.SetFlags(0)
	const distance = 1500 * time.Microsecond
	tables := []table{
		{"distance", distance, distanceContests()},
		{"transactions", distance, transactionContests()},
		{"loopback", 0, loopbackContests()},
		{"memory", 0, memoryContests()},
	}
	if *child != "" {
		var t, c, i int
		must(fmt.Sscan(*child, &t, &c, &i))
		fmt.Print(tables[t].contests[c].measure(i))
		return
	}
	fmt.Printf("%s %s/%s, %d cores, medians of %d\n", runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), *rounds)
	ran := false
	for i, t := range tables {
		ran = t.run(i) || ran
	}
	if !ran {
		log.Fatalf("no row matches %q", *rowNames)
	}
}

// measure numbers the contenders from the first row to the last rival.
func (c contest) measure(i int) float64 {
	if i >= len(c.rows) {
		return c.rivals[i-len(c.rows)].measure()
	}
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	return c.rows[i].measure()
}

// chosen returns the numbers of the contenders that the flags ask for.
func (c contest) chosen(table string) (rows, rivals []int) {
	for i, r := range c.rows {
		if must(regexp.MatchString(*rowNames, table+": "+r.name)) {
			rows = append(rows, i)
		}
	}
	for i, r := range c.rivals {
		if must(regexp.MatchString(*rivalNames, r.name)) {
			rivals = append(rivals, len(c.rows)+i)
		}
	}
	return rows, rivals
}

func (t table) run(index int) (ran bool) {
	for n, c := range t.contests {
		rows, rivals := c.chosen(t.name)
		if len(rows) == 0 {
			continue
		}
		if !ran {
			t.printHeading()
			ran = true
		}
		figures := c.run(fmt.Sprint(index, n), t.delay, slices.Concat(rows, rivals))
		var others []result
		for _, i := range rivals {
			others = append(others, result{c.rivals[i-len(c.rows)].name, median(figures[i])})
		}
		slices.SortFunc(others, func(a, b result) int { return cmp.Compare(a.median, b.median) })
		for _, i := range rows {
			c.rows[i].print(median(figures[i]), c.unit, others)
		}
	}
	return ran
}

// run returns every round's figure for each of the contenders.
func (c contest) run(place string, delay time.Duration, contenders []int) map[int][]float64 {
	url := must(os.MkdirTemp("", "bench")) // for SQLite
	defer os.RemoveAll(url)
	if c.server != nil {
		server := must(c.server())
		defer func() { check(server.Close()) }()
		url = server.URL
		if delay > 0 {
			proxy := must(servers.NewProxy(server.Addr))
			defer proxy.Close()
			proxy.Delay(delay)
			url = server.Via(proxy)
		}
	}
	figures := map[int][]float64{}
	for range *rounds {
		for _, i := range contenders {
			cmd := exec.Command(must(os.Executable()), "-child", fmt.Sprint(place, " ", i), "-url", url, "-cpuprofile", *profile)
			cmd.Stderr = os.Stderr
			figures[i] = append(figures[i], must(strconv.ParseFloat(string(must(cmd.Output())), 64)))
		}
	}
	return figures
}

func median(figures []float64) float64 {
	slices.Sort(figures)
	return figures[len(figures)/2]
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
