// Package wiring finds the mistakes in connecting handlers to stores that would
// otherwise lose messages, or run them twice, without a sign.
package wiring

import (
	"fmt"
	"reflect"
)

// CheckDecorator returns an error if store was meant to be a Claimer, or has one
// inside, and is not one. The type parameters are the two contracts.
func CheckDecorator[Store, Claimer any](store Store) error {
	v, plain, claimer := reflect.ValueOf(store), reflect.TypeFor[Store](), reflect.TypeFor[Claimer]()
	if v.Type().Implements(claimer) {
		return nil
	}
	if _, ok := withPointerMethods(v.Type()).MethodByName("Claim"); ok {
		return fmt.Errorf("%v has a Claim method but is not a Claimer, so copies would run at once in several processes; "+
			"give it Claim, Renew and Finish exactly as in idempotency.Claimer, and pass a pointer if they have pointer receivers", v.Type())
	}
	if inner := findClaimer(v, plain, claimer, 8); inner != nil {
		return fmt.Errorf("%v hides the claims of the %v inside it, so copies would run at once in several processes; "+
			"embed that store as an idempotency.Claimer, and not as a Store", v.Type(), inner)
	}
	return nil
}

func withPointerMethods(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer || t.Kind() == reflect.Interface {
		return t
	}
	return reflect.PointerTo(t)
}

// findClaimer reads only the fields that are stores, as others may be in use.
func findClaimer(v reflect.Value, store, claimer reflect.Type, depth int) reflect.Type {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if !v.IsValid() || depth == 0 {
		return nil
	}
	if reflect.PointerTo(v.Type()).Implements(claimer) {
		return v.Type()
	}
	for i := 0; v.Kind() == reflect.Struct && i < v.NumField(); i++ {
		if field := v.Field(i); withPointerMethods(field.Type()).Implements(store) {
			if inner := findClaimer(field, store, claimer, depth-1); inner != nil {
				return inner
			}
		}
	}
	return nil
}
