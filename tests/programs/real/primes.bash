# shellcheck shell=bash
# Factorises the numbers up to $1, with a trap and subshells.
set -eu
LC_ALL=C.UTF-8
signals=0
trap 'signals=$((signals + 1))' USR1
declare -A counts

for ((number = 2; number <= $1; number++)); do
    rest=$number factors=()
    for ((factor = 2; factor * factor <= rest; )); do
        if ((rest % factor)); then
            factor=$((factor + 1))
        else
            factors+=("$factor")
            rest=$((rest / factor))
        fi
    done
    text="${factors[*]} $rest"
    printf '%d = %s\n' "$number" "${text// /×}"
    counts[$rest]=$((${counts[$rest]:-0} + 1))
    if ((number % 20 == 0)); then
        kill -USR1 $$
        [[ $(printf %s "$text") =~ ^2\ 2 ]]
    fi
done
echo "${#counts[@]} largest factors"
((signals == $1 / 20))
