package integration

import (
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

const (
	workerEnv = "IDEMPOTENCY_TEST_WORKER" // holds the drill of a test binary that is to be a worker
	hangLimit = 90 * time.Second          // only tells a hang from a slow machine
)

func TestMain(m *testing.M) {
	if settings := os.Getenv(workerEnv); settings != "" {
		log.Fatal(serveOrders(settings))
	}
	// The tests that call t.Parallel mostly sleep. The command line can override this.
	_ = flag.Set("test.parallel", "16")
	m.Run()
	if err := closeSharedServers(); err != nil {
		log.Fatal(err)
	}
}

type wrapMode string

const (
	viaWrap  wrapMode = "Wrap"
	viaBatch wrapMode = "WrapBatch"
	viaTx    wrapMode = "WrapTx"
)

func (b backend) wrapModes() []wrapMode {
	if b.redis != nil {
		return []wrapMode{viaWrap, viaBatch}
	}
	return []wrapMode{viaWrap, viaBatch, viaTx}
}

// A drill is one consumer under test. Its replicas share all but the Trap.
type drill struct {
	Backend, Address string
	Namespace        string // under WrapTx, also the table of business rows
	Mode             wrapMode
	Lease, Wait      time.Duration
	MaxAttempts      int
	Trap             trap
}

// A trap is what a worker does after the work on trapOrder, still in the handler.
type trap int

const trapOrder = "trap"

const (
	trapCrash         trap = iota + 1
	trapFreezeSucceed      // stop until SIGCONT, then return nil
	trapFreezeFail
)

func newDrill(t *testing.T, b backend, address string, mode wrapMode) (drill, connection) {
	d := drill{Backend: b.name, Address: address, Namespace: "orders_" + rand.Text(), Mode: mode}
	c := b.connect(t, address, d.Namespace)
	if mode == viaTx {
		_, err := c.db.Exec("CREATE TABLE " + d.Namespace + " (id varchar(64))")
		noFault(t, err)
	}
	return d, c
}

// A consumer returns how many leading orders it finished, whichever way it is wrapped.
type consumer func(context.Context, []string) (int, error)

func (d drill) consumer(g idempotency.Guard[string], work func(context.Context, string) error) consumer {
	inTurn := func(handle func(context.Context, string) error) consumer {
		return func(ctx context.Context, ids []string) (int, error) {
			for i, id := range ids {
				if err := handle(ctx, id); err != nil {
					return i, err
				}
			}
			return len(ids), nil
		}
	}
	g.Lease, g.Wait, g.MaxAttempts = d.Lease, d.Wait, d.MaxAttempts
	switch d.Mode {
	case viaBatch:
		return g.WrapBatch(inTurn(work))
	case viaTx:
		return inTurn(sqlstore.WrapTx(g, func(ctx context.Context, tx *sql.Tx, id string) error {
			if _, err := tx.ExecContext(ctx, fmt.Sprintf("INSERT INTO %s VALUES ('%s')", d.Namespace, id)); err != nil {
				return err
			}
			return work(ctx, id)
		}))
	}
	return inTurn(g.Wrap(work))
}

// effects counts what lasts of each order: its runs, or under WrapTx its rows.
func (d drill) effects(t *testing.T, c connection, runs map[string]int) map[string]int {
	if d.Mode != viaTx {
		return runs
	}
	rows, err := c.db.Query("SELECT id FROM " + d.Namespace)
	noFault(t, err)
	defer rows.Close()
	counts := map[string]int{}
	for rows.Next() {
		var id string
		noFault(t, rows.Scan(&id))
		counts[id]++
	}
	noFault(t, rows.Err())
	return counts
}

// audit checks that each order took effect once, or as many more times as are
// excused. WrapTx has no excuses.
func (d drill) audit(t *testing.T, c connection, orders []string, runs, excused map[string]int) {
	t.Helper()
	effects, lost, twice := d.effects(t, c, runs), 0, 0
	orders = slices.Compact(slices.Sorted(slices.Values(orders)))
	for _, id := range orders {
		n, most := effects[id], 1
		if d.Mode != viaTx {
			most += excused[id]
		}
		if n == 0 {
			lost++
		} else if n > 1 {
			twice++
		}
		if n == 0 || n > most {
			t.Errorf("%s: order %s took effect %d times, want 1 to %d", d.Mode, id, n, most)
		}
	}
	t.Logf("%s: %d orders, %d lost, %d twice", d.Mode, len(orders), lost, twice)
}

// nthOrder makes every fourth delivery a copy of a recent one.
func nthOrder(n int) string {
	if n%4 == 3 {
		n -= 1 + n%3
	}
	return fmt.Sprint(n)
}

// A parcel is one call of a worker's consumer.
type parcel struct {
	Number int
	Orders []string
}

// A workerNote is a line of a worker's output, or the news of its death.
type workerNote struct {
	Parcel   int
	Ran      string // the order whose work was just done; if empty, the consumer has returned
	Finished int
	Err      string

	from *workerProcess
	died bool
}

func serveOrders(settings string) error {
	var d drill
	if err := json.Unmarshal([]byte(settings), &d); err != nil {
		return err
	}
	b := backends[slices.IndexFunc(backends, func(b backend) bool { return b.name == d.Backend })]
	c, err := b.open(context.Background(), d.Address, d.Namespace, 0)
	if err != nil {
		return err
	}
	// A process that stops inside a statement, such as the clean-up's, keeps a lock
	// on the whole SQLite file. So a trap first takes the pool's only connection.
	quiesce := func() (resume func()) { return func() {} }
	if b.dialect == sqlstore.SQLite && d.Trap != 0 && d.Mode != viaTx {
		c.db.SetMaxOpenConns(1)
		quiesce = func() func() {
			conn, err := c.db.Conn(context.Background())
			if err != nil {
				log.Fatal(err)
			}
			return func() { _ = conn.Close() }
		}
	}
	// One short write to a pipe is atomic, and outlives a kill.
	say := func(n workerNote) { _ = json.NewEncoder(os.Stdout).Encode(n) }
	type parcelKey struct{}
	consume := d.consumer(c.guard(), func(ctx context.Context, id string) error {
		say(workerNote{Parcel: ctx.Value(parcelKey{}).(int), Ran: id})
		if id == trapOrder && d.Trap != 0 {
			defer quiesce()()
			return d.spring(ctx)
		}
		time.Sleep(time.Millisecond)
		return nil
	})
	for in := json.NewDecoder(os.Stdin); ; {
		var p parcel
		if err := in.Decode(&p); err != nil {
			return err
		}
		go func() {
			n, err := consume(context.WithValue(context.Background(), parcelKey{}, p.Number), p.Orders)
			note := workerNote{Parcel: p.Number, Finished: n}
			if err != nil {
				note.Err = err.Error()
			}
			say(note)
		}()
	}
}

func (d drill) spring(ctx context.Context) error {
	thawed, stop := make(chan os.Signal, 1), syscall.SIGSTOP
	signal.Notify(thawed, syscall.SIGCONT)
	if d.Trap == trapCrash {
		stop = syscall.SIGKILL
	}
	_ = syscall.Kill(os.Getpid(), stop)
	<-thawed
	if d.Mode != viaTx { // a transaction goes on, and the first commit wins
		<-ctx.Done()
		if !errors.Is(context.Cause(ctx), idempotency.ErrLeaseLost) {
			return context.Cause(ctx)
		}
	}
	if d.Trap == trapFreezeFail {
		return errOrderFailed
	}
	return nil
}

var errOrderFailed = errors.New("the order failed")

type workerProcess struct {
	*os.Process
	in *json.Encoder
}

// A crew is a drill's worker processes, and the count of what they have run.
type crew struct {
	t     *testing.T
	notes chan workerNote
	runs  map[string]int
}

func newCrew(t *testing.T) *crew { return &crew{t, make(chan workerNote), map[string]int{}} }

func (c *crew) hire(d drill) *workerProcess {
	settings, err := json.Marshal(d)
	noFault(c.t, err)
	self, err := os.Executable()
	noFault(c.t, err)
	cmd := exec.CommandContext(c.t.Context(), self)
	cmd.Env = append(os.Environ(), workerEnv+"="+string(settings), "GORACE=halt_on_error=1")
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // a frozen worker would not see its input end
	in, err := cmd.StdinPipe()
	noFault(c.t, err)
	out, err := cmd.StdoutPipe()
	noFault(c.t, err)
	noFault(c.t, cmd.Start())
	w := &workerProcess{cmd.Process, json.NewEncoder(in)}

	var reader sync.WaitGroup
	c.t.Cleanup(reader.Wait)
	reader.Go(func() {
		for lines, died := json.NewDecoder(out), false; !died; {
			note := workerNote{from: w}
			if died = lines.Decode(&note) != nil; died {
				_ = cmd.Wait()
				if cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
					c.t.Errorf("a worker ended by itself: %v", cmd.ProcessState)
				}
			}
			note.died = died
			select {
			case c.notes <- note:
			case <-c.t.Context().Done():
			}
		}
	})
	return w
}

// send ignores errors: a dead worker is reported by its last note.
func (w *workerProcess) send(p parcel) { _ = w.in.Encode(p) }

func (c *crew) next() (note workerNote) {
	c.t.Helper()
	select {
	case note = <-c.notes:
	case <-time.After(hangLimit):
		c.t.Fatal("the workers hang")
	}
	if note.Ran != "" {
		c.runs[note.Ran]++
	}
	return note
}

// result waits until a consumer returns or a worker dies.
func (c *crew) result() workerNote {
	c.t.Helper()
	for {
		if note := c.next(); note.Ran == "" {
			return note
		}
	}
}

func noFault(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func awaitCondition(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(hangLimit); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until", what)
		}
	}
}
