// Goroutines count the words of a file, with channels, maps, hashing and the garbage collector.
package main

import (
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"runtime"
	"sort"
	"strings"
)

const workers = 3

func count(lines <-chan string, results chan<- map[string]float64) {
	weights := map[string]float64{}
	for line := range lines {
		for _, word := range strings.Fields(strings.ToUpper(line))[1:] {
			weights[word] += math.Floor(math.Sqrt(float64(len(line))))
		}
	}
	results <- weights
}

func main() {
	text, err := os.ReadFile(os.Args[1])
	if err != nil {
		panic(err)
	}
	lines, results := make(chan string, 64), make(chan map[string]float64)
	for i := 0; i < workers; i++ {
		go count(lines, results)
	}
	for _, line := range strings.Split(strings.TrimSpace(string(text)), "\n") {
		lines <- line
	}
	close(lines)

	total := map[string]float64{}
	for i := 0; i < workers; i++ {
		for word, weight := range <-results {
			total[word] += weight
		}
	}
	runtime.GC()
	var rows []string
	for word, weight := range total {
		rows = append(rows, fmt.Sprintf("%s %.1f", word, weight))
	}
	sort.Strings(rows)
	fmt.Printf("%d words, %x\n", len(rows), sha256.Sum256([]byte(strings.Join(rows, "\n"))))
}
