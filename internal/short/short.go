// Package short bounds the length of ids and fingerprints.
package short

import "crypto/sha256"

const (
	// Verbatim is the length of the longest string that is kept as it is.
	Verbatim = 128

	// Max is the length of the longest result of Form.
	Max = Verbatim + 1
)

// Form returns s, or for a long s its first bytes and its SHA-256. That is Max
// bytes in all, so it cannot equal a short string. Stored records depend on it.
func Form(s string) string {
	if len(s) <= Verbatim {
		return s
	}
	sum := sha256.Sum256([]byte(s))
	return s[:Max-len(sum)] + string(sum[:])
}
