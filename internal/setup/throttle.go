package setup

import (
	"sync/atomic"
	"time"
)

// A Throttle keeps many failing calls from each starting the same repair. The zero
// value is ready.
type Throttle struct{ last atomic.Int64 }

// Allow reports true at most once in each period.
func (t *Throttle) Allow(period time.Duration) bool {
	now, last := time.Now().UnixNano(), t.last.Load()
	return time.Duration(now-last).Abs() >= period && t.last.CompareAndSwap(last, now)
}
