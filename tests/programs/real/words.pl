# Finds the entropy of the words in a file, with a locale and a signal handler.
use strict;
use POSIX qw(setlocale LC_ALL);
use locale;

setlocale(LC_ALL, 'C.UTF-8') or die 'there is no such locale';
my ($signals, $total, $entropy, %counts) = (0, 0, 0);
$SIG{USR1} = sub { $signals++ };

while (my $line = <>) {
    while ($line =~ /(\w+)/g) {
        $counts{ucfirst $1}++;
        $total++;
    }
    kill USR1 => $$ if $. % 50 == 0;
}
for my $word (sort { $counts{$b} <=> $counts{$a} or $a cmp $b } keys %counts) {
    my $share = $counts{$word} / $total;
    $entropy -= $share * log($share) / log(2);
    printf "%-12s %.5f %g\n", $word, $share, sqrt($entropy);
}
$signals == int($. / 50) or die 'a signal was lost';
