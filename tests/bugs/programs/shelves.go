// cause: panic. A shelf is given a number beyond the last.
package main

type Store struct {
	shelves []int
	current int
}

var store = Store{shelves: make([]int, 4)} // stored, too

//go:noinline
func moveTo(shelf int) {
	store.current = shelf + 1 // stored
}

//go:noinline
func count() (sum int) {
	for i := 0; i < 3_000_000; i++ {
		sum = sum*31 + i
	}
	return
}

func main() {
	moveTo(3)
	sum := count()
	store.shelves[store.current] = sum // raised
}
