// Short-lived bignums, as in factoring: every operation returns a new number of a few dozen bytes.
// A recurrence gives residues, each is divided by small primes, and the smoother ones are kept for
// a while. It ignores THREADS.
#include "workload.h"

enum { RESIDUES = 220000, KEPT = 4096 };

static const uint16_t PRIMES[] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53};

// Its digits are in base 65,536, the lowest first, and the highest is not zero.
typedef struct {
    uint32_t length;
    uint16_t digits[];
} Number;

static Number *blank(uint32_t length) {
    Number *n = present(malloc(sizeof(Number) + length * sizeof(uint16_t)));
    n->length = length;
    return n;
}

static Number *trimmed(Number *n) {
    while (n->length && !n->digits[n->length - 1]) n->length--;
    return n;
}

static uint32_t digit(const Number *n, uint32_t place) {
    return place < n->length ? n->digits[place] : 0;
}

static Number *small(uint16_t value) {
    Number *n = blank(1);
    n->digits[0] = value;
    return trimmed(n);
}

// a × factor + b, cut to at most `length` digits.
static Number *multiply_add(const Number *a, const Number *factor, const Number *b, uint32_t length) {
    Number *n = blank(length);
    uint32_t carry = 0;
    for (uint32_t i = 0; i < length; i++, carry >>= 16) {
        carry += digit(a, i) * digit(factor, 0) + digit(b, i);
        n->digits[i] = carry;
    }
    return trimmed(n);
}

// The divisor has one digit.
static Number *divide(const Number *a, const Number *divisor, Number **remainder) {
    Number *quotient = blank(a->length);
    uint32_t rest = 0;
    for (uint32_t i = a->length; i--;) {
        rest = rest << 16 | a->digits[i];
        quotient->digits[i] = rest / divisor->digits[0];
        rest %= divisor->digits[0];
    }
    *remainder = small(rest);
    return trimmed(quotient);
}

// Divides `*n` by the prime as often as that goes, and says how often.
static uint32_t strip(Number **n, uint16_t prime) {
    Number *divisor = small(prime);
    uint32_t power = 0;
    for (int exact = 1; exact; power += exact) {
        Number *remainder, *quotient = divide(*n, divisor, &remainder);
        exact = quotient->length && !remainder->length;
        free(remainder);
        free(exact ? *n : quotient);
        if (exact) *n = quotient;
    }
    free(divisor);
    return power;
}

int main(int argc, char **argv) {
    long residues = RESIDUES * read_scale(argc, argv).percent / 100;
    static Number *kept[KEPT];
    Number *before = small(1), *last = small(2), *one = small(1), *zero = small(0);
    uint64_t random = 1, sum = 0;
    for (long i = 0; i < residues; i++) {
        Number *factor = small(1 + below(&random, UINT16_MAX));
        Number *next = multiply_add(last, factor, before, 12);
        free(factor);
        free(before);
        before = last;
        last = next;

        Number *residue = multiply_add(last, one, zero, 2 + below(&random, 9));
        uint32_t factors = 0;
        for (size_t p = 0; p < sizeof PRIMES / sizeof *PRIMES; p++) factors += strip(&residue, PRIMES[p]);
        if (factors > 4) {
            Number **place = &kept[below(&random, KEPT)], *older = *place;
            *place = residue;
            residue = older;
        }
        sum = sum * 31 + factors + (residue ? digit(residue, 0) : 0);
        free(residue);
    }
    return report(sum);
}
