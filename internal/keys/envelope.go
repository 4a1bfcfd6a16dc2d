package keys

import (
	"bytes"
	"encoding/json"
	"errors"
	"strings"
	"unicode/utf8"
)

// InEnvelope returns meta.id of a JSON body, or "".
func InEnvelope(body []byte) string {
	// The decoder gives a name that is not exact to the first field that fits.
	type meta struct {
		AnyCase json.RawMessage `json:"ID"`
		Exact   json.RawMessage `json:"id"`
	}
	var envelope struct {
		AnyCase meta `json:"META"`
		Exact   meta `json:"meta"`
	}
	err := json.Unmarshal(bytes.TrimPrefix(body, []byte("\ufeff")), &envelope)
	if err != nil && !errors.As(err, new(*json.UnmarshalTypeError)) { // which spoils no other field
		return ""
	}
	for _, id := range [...]json.RawMessage{envelope.Exact.Exact, envelope.Exact.AnyCase, envelope.AnyCase.Exact, envelope.AnyCase.AnyCase} {
		if len(id) > 0 {
			return literal(string(id))
		}
	}
	return ""
}

// literal returns a JSON number as it is, and a string decoded unless that loses
// anything.
func literal(raw string) string {
	switch {
	case raw[0] == '-' || '0' <= raw[0] && raw[0] <= '9':
		return raw
	case raw[0] != '"' || !utf8.ValidString(raw):
		return ""
	case !strings.Contains(raw, `\`):
		return raw[1 : len(raw)-1]
	case strings.ContainsRune(unquote(hideReplacements.Replace(strings.ToLower(raw))), utf8.RuneError):
		return "" // half a surrogate pair
	}
	return unquote(raw)
}

// hideReplacements takes out each U+FFFD that the sender wrote, so that any
// left after decoding is the decoder's.
var hideReplacements = strings.NewReplacer(`\\`, "-", `\ufffd`, "-", "\ufffd", "-")

func unquote(literal string) (s string) {
	if json.Unmarshal([]byte(literal), &s) != nil {
		return ""
	}
	return s
}
