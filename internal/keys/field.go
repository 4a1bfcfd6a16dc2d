package keys

import (
	"fmt"
	"reflect"
	"unsafe"
)

// MetaID returns a function that reads the field Meta.ID or Meta.Id of a message.
// It gives "" if a pointer on the way is nil.
func MetaID[M any]() (func(M) string, error) {
	p := path{end: reflect.TypeFor[M]()}
	switch found := p.descend("Meta") && (p.descend("ID") || p.descend("Id")); {
	case !found:
		return nil, fmt.Errorf("%v has no field Meta.ID", reflect.TypeFor[M]())
	case !Supports(p.end):
		return nil, fmt.Errorf("Meta.ID of %v is a %v, and not %s", reflect.TypeFor[M](), p.end, Types)
	case p.end.Kind() == reflect.String: // apart, as reflection moves the message to the heap
		return func(m M) string {
			if id := p.from(unsafe.Pointer(&m)); id != nil {
				return *(*string)(id)
			}
			return ""
		}, nil
	}
	return func(m M) string { return Of(reflect.NewAt(p.end, p.from(unsafe.Pointer(&m))).Elem()) }, nil
}

// A path leads from a message to a field: a byte offset, after one for each pointer
// to follow. Reflection checks it once; on every message it would cost a sixth more.
type path struct {
	pointers []uintptr
	offset   uintptr
	end      reflect.Type
}

func (p *path) descend(name string) bool {
	if p.follow(); p.end.Kind() != reflect.Struct {
		return false
	}
	named, ok := p.end.FieldByName(name)
	for _, i := range named.Index {
		p.follow()
		p.offset, p.end = p.offset+p.end.Field(i).Offset, p.end.Field(i).Type
	}
	return ok
}

func (p *path) follow() {
	if p.end.Kind() == reflect.Pointer {
		*p = path{pointers: append(p.pointers, p.offset), end: p.end.Elem()}
	}
}

// from returns the field's address, or nil.
func (p *path) from(message unsafe.Pointer) unsafe.Pointer {
	for _, offset := range p.pointers {
		if message = *(*unsafe.Pointer)(unsafe.Add(message, offset)); message == nil {
			return nil
		}
	}
	return unsafe.Add(message, p.offset)
}
