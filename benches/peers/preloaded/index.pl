# Builds lines of text, splits them into words, indexes the words and sorts the index.
use strict;
use warnings;

my ($state, $sum) = (1, 0);

sub word {
    $state = $state * 48271 % 2147483647;
    return "w" . $state % 60000;
}

for (1 .. 2) {
    my @lines = map { join " ", map { word() } 0 .. $_ % 15 } 1 .. 12000;
    my %index;
    for my $number (0 .. $#lines) {
        push @{ $index{$_} }, { line => $number } for split / /, $lines[$number];
    }
    $sum = ($sum * 31 + $index{$_}[-1]{line}) % 2147483647 for sort keys %index;
}
print "$sum\n";
