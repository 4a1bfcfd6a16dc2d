package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// An aim is what a row should reach. The zero value asks for nothing.
type aim struct {
	target, goal float64 // for the best rival's figure over ours
	capped       bool    // the target is instead the most that our own figure may be
}

func atMost(figure float64) aim { return aim{target: figure, capped: true} }

type result struct {
	name   string
	median float64
}

func (t table) printHeading() {
	fmt.Print("\n## ", t.name)
	if t.delay > 0 {
		fmt.Printf(", %v each way", t.delay)
	}
	fmt.Println("\n\n| Work | Ours | Best rival | Ratio | Target | Goal | Other rivals |\n|---|---|---|---|---|---|---|")
}

// print takes the rivals from best to worst.
func (r row) print(ours float64, unit string, rivals []result) {
	var best, ratio, target, goal string
	var others []string
	for _, rival := range rivals {
		others = append(others, rival.name+" "+digits(rival.median))
	}
	if len(rivals) > 0 {
		times := rivals[0].median / ours
		best, others, ratio = others[0], others[1:], fmt.Sprintf("%.2f×", times)
		if r.aim.target > 0 {
			target = fmt.Sprintf("%g×", r.aim.target) + when(times < r.aim.target, ", missed")
		}
		if r.aim.goal > 0 {
			goal = fmt.Sprintf("%g×", r.aim.goal) + when(times >= r.aim.goal, ", reached")
		}
	}
	if r.aim.capped {
		target = fmt.Sprintf("at most %g", r.aim.target) + when(ours > r.aim.target, ", missed")
	}
	cells := []string{r.name, digits(ours) + " " + unit, best, ratio, target, goal, strings.Join(others, ", ")}
	fmt.Println("|", strings.Join(cells, " | "), "|")
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

func digits(f float64) string {
	return strconv.FormatFloat(f, 'f', max(0, 2-int(math.Log10(max(f, 1)))), 64)
}
