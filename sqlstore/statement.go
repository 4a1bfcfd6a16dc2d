package sqlstore

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// A statement is SQL text with {word}s and ? marks, and an argument for each mark.
// An argument is an int64, a []byte, or a string of this package's making that
// needs no escaping. Users' text is always a []byte.
type statement struct {
	text string
	args []any
}

func stmt(text string, args ...any) statement { return statement{text, args} }

func (a statement) then(b statement) statement {
	return statement{a.text + " " + b.text, slices.Concat(a.args, b.args)}
}

// list repeats a piece of text for each request, with that request's arguments.
func list(rs []*request, piece, separator string, args func(*request) []any) statement {
	s := statement{text: piece + strings.Repeat(separator+piece, len(rs)-1)}
	for _, r := range rs {
		s.args = append(s.args, args(r)...)
	}
	return s
}

// perID is an expression that has each request's own value in its row.
func perID[V int64 | []byte](rs []*request, value func(*request) V) statement {
	cases := list(rs, "WHEN ? THEN ?{int}", " ", func(r *request) []any { return []any{r.id, value(r)} })
	return statement{"CASE id " + cases.text + " END", cases.args}
}

// these is the condition for the rows of rs.
func these(namespace string, rs []*request) statement {
	return stmt("namespace = ? AND id IN (", namespace).then(list(rs, "?", ", ", func(r *request) []any { return []any{r.id} })).then(stmt(")"))
}

// render returns SQL with numbered parameters, or with literals in their place.
//
// Most drivers take two exchanges for a statement with parameters. That doubles its
// time, and a pooler can give the second to another session, which then runs
// somebody else's statement. So parameters are only for pgx, which takes one.
func (t *table) render(st statement, parameters bool) (text string, args []any) {
	var b strings.Builder
	for i, part := range strings.Split(st.text, "?") {
		_, _ = t.words.WriteString(&b, part)
		if i == len(st.args) {
			break
		} else if parameters {
			b.WriteString("$" + strconv.Itoa(i+1))
			continue
		}
		switch arg := st.args[i].(type) {
		case []byte:
			fmt.Fprintf(&b, t.dialect.bytes, arg)
		case string:
			b.WriteString("'" + arg + "'")
		default:
			b.WriteString(strconv.FormatInt(arg.(int64), 10))
		}
	}
	if parameters {
		args = st.args
	}
	return b.String(), args
}
