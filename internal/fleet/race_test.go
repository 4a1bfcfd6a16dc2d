//go:build race

package fleet

// A seed takes several times as long under the race detector.
func init() { *seeds = "1-600" }
