/* Calls nothing of the heap's, though the C library does for it. */

#include <stdio.h>

int main(void) { return puts("hello") < 0; }
