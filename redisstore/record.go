package redisstore

import (
	"fmt"
	"strconv"
	"strings"
)

// Format 1 is one string per id:
//
//	1:done:<fingerprint>
//	1:open:<tally>:<retention in ms>:<token, if it has an owner>
//
// An open record expires a retention after its lease, so the lease is running
// while the key has longer than the retention to live. No clock is read.
const (
	donePrefix = "1:done:"
	openPrefix = "1:open:"
)

type record struct {
	done         bool
	fingerprint  string
	tally, token int64
	retention    int64 // of an open record
}

func openRecord(tally int64, retention string, token int64) string {
	b := append(make([]byte, 0, 80), openPrefix...)
	b = append(strconv.AppendInt(b, tally, 10), ':')
	b = append(append(b, retention...), ':')
	return string(strconv.AppendInt(b, token, 10))
}

// read parses a command's reply. A null one is the zero record.
func read(c *Command) (record, error) {
	if c.Err != nil || c.Null {
		return record{}, c.Err
	}
	if fingerprint, ok := strings.CutPrefix(c.Reply, donePrefix); ok {
		return record{done: true, fingerprint: fingerprint}, nil
	}
	if rest, ok := strings.CutPrefix(c.Reply, openPrefix); ok {
		if fields := strings.Split(rest, ":"); len(fields) == 3 {
			tally, err1 := strconv.ParseUint(fields[0], 10, 63)
			retention, err2 := strconv.ParseUint(fields[1], 10, 63)
			token, err3 := strconv.ParseUint("0"+fields[2], 10, 63)
			if err1 == nil && err2 == nil && err3 == nil {
				return record{tally: int64(tally), token: int64(token), retention: int64(retention)}, nil
			}
		}
	}
	return record{}, fmt.Errorf("the key %q holds a record of unknown format, perhaps from a newer release", c.Key)
}

// Scripts serve only the rare steps, so they are sent whole and never depend on
// the server's script cache. Each returns the record as it then stands.
// ARGV is: token, addition to the tally, retention, retention plus lease, and for
// recordScript the new record.
//
// The first line declares that the script writes. A replica therefore refuses it
// outright, and cannot answer from records that are out of date.
func script(flags, body string) []string {
	return []string{"EVAL", "#!lua" + flags + `
local key, token = KEYS[1], ARGV[1]
local record = redis.call('GET', key)
local tally, keep, owner = string.match(record or '', '^1:open:(%d+):(%d+):(%d*)$')
local function free() return tally and redis.call('PTTL', key) <= tonumber(keep) end
local function put(value, ms) record = value redis.call('SET', key, value, 'PX', ms) end
local function write(n, holder, ms) put(string.format('1:open:%d:%s:%s', n, ARGV[3], holder), ms) end
local function remove() record = false redis.call('DEL', key) end
` + body + `
return record`, "1"}
}

// evenIfFull lets a script write on a server that has reached maxmemory. Such a
// script must not add a key for every new id.
const evenIfFull = " flags=allow-oom"

const claimBody = `if owner == token then write(tally, token, ARGV[4])
elseif not record or free() then write((tally or 0) + ARGV[2], token, ARGV[4]) end`

var (
	claimScript      = script("", claimBody)
	claimKnownScript = script(evenIfFull, "if record then "+claimBody+" end")
	claimTestScript  = script(evenIfFull, claimBody)

	renewScript = script(evenIfFull, `if owner == token then write(tally, token, ARGV[4]) end`)

	// Remember has no token, and its id may be new.
	recordScript = script(evenIfFull, `if record or token ~= '0' then put(ARGV[5], ARGV[3]) end`)

	releaseScript = script(evenIfFull, `if owner == token then
  if tally + ARGV[2] > 0 then write(tally + ARGV[2], '', ARGV[3]) else remove() end
end`)

	// Its reply has the key's time to live and a space before the record.
	lookupScript = script(evenIfFull, `if record then record = string.format('%d ', redis.call('PTTL', key)) .. record end`)

	forgetScript = script(evenIfFull, `if free() or string.find(record or '', '^1:done:') then remove() end`)
)
