package ledger

// A History counts the trouble with an id. Stores keep it as a claim's tally, so
// its units cannot change.
type History int64

// The units of a History.
const (
	Suspicion History = 1
	Failure   History = 1000
)

// Failures returns the number of runs that count against the message.
func (h History) Failures() int { return int(h / Failure) }

// Suspicions returns the number of calls that failed with no known culprit.
func (h History) Suspicions() int { return int(h % Failure) }

// Change returns what a run's end adds to h.
func (h History) Change(end End) History {
	return [...]History{Succeeded: -h, Failed: Failure, Suspected: Suspicion, Parked: -h}[end]
}
