# Sums up the lines of a file by their second word.
{
    vowels = gsub(/[aeiou]/, "&")
    lines[$2]++
    weight[$2] += sqrt($1) * vowels / NF
    if (match($0, /k[a-z]+ m/))
        pairs[toupper(substr($0, RSTART, RLENGTH))]++
}

END {
    count = asorti(lines, words)
    for (i = 1; i <= count; i++)
        printf "%-12s %5d %10.3f\n", words[i], lines[words[i]], weight[words[i]]
    print length(pairs), "pairs"
}
