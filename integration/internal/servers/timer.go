package servers

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A timer is a timerfd. An idle Go process rounds its own timers up to whole
// milliseconds, but wakes at once for a descriptor, and no thread waits on it.
type timer struct{ *os.File }

func newTimer() (timer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return timer{}, err
	}
	return timer{os.NewFile(uintptr(fd), "timer")}, nil
}

// sleepUntil fails if the timer is closed before due.
func (t timer) sleepUntil(due time.Time) error {
	left := time.Until(due)
	if left <= 0 {
		return nil
	}
	raw, err := t.SyscallConn()
	if err != nil {
		return err
	}
	// Setting the timer clears its last expiry, so it is never read: the first
	// call sets it and waits, and each later one checks the clock.
	var set bool
	var setErr error
	err = raw.Read(func(fd uintptr) (done bool) {
		if set {
			return !time.Now().Before(due)
		}
		set, setErr = true, unix.TimerfdSettime(int(fd), 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(left))}, nil)
		return setErr != nil
	})
	return errors.Join(err, setErr)
}
