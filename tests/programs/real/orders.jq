# Makes $size orders, passes them through JSON text, and sums them up by customer.
[range($size) | {id: ., customer: "customer-\(. * 7919 % 97)", price: ((. * 31 % 1000) / 8), tags: [. % 3, . % 5]}]
| tojson | fromjson
| map(select(.customer | test("[0-8]$")))
| group_by(.customer)
| map({customer: (.[0].customer | ascii_upcase), orders: length, spread: (map(.price * .price) | add | sqrt)})
| sort_by(-.spread)
