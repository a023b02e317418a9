// cause: null-pointer. A goroutine signs the user out, and another goes on without looking.
package main

type User struct{ visits, score int }

var user = &User{}

//go:noinline
func signOut(done chan bool) {
	user = nil // stored
	done <- true
}

//go:noinline
func count() (sum int) {
	for i := 0; i < 3_000_000; i++ {
		sum = sum*31 + i
	}
	return
}

func main() {
	done := make(chan bool)
	go signOut(done)
	<-done
	sum := count()
	user.score += sum
}
