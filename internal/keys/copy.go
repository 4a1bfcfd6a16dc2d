package keys

import (
	"strings"
	"unsafe"
)

// Some clients make ids over buffers that they reuse while the handler runs, so a
// key is copied before that starts.

// A Copier copies many keys into one allocation. The zero value is ready.
type Copier struct{ block strings.Builder }

const blockSize = 2048

// Copy returns a copy of key that never changes.
func (c *Copier) Copy(key string) string {
	if len(key) > c.block.Cap()-c.block.Len() {
		c.block.Reset()
		c.block.Grow(max(len(key), blockSize))
	}
	c.block.WriteString(key)
	return c.block.String()[c.block.Len()-len(key):]
}

// CopyTo returns a copy of key in buf, which has room for it and is left alone after.
func CopyTo(buf []byte, key string) string { return unsafe.String(&buf[0], copy(buf, key)) }
