// Strings that are built side by side, with a `realloc` to the exact length for every piece. Most
// end as a short line and a few as a long text; some are cut in half before they go on.
#include "workload.h"

enum { STRINGS = 1000, LONGEST_PIECE = 48 };

// For each thread.
static long pieces = 5000000;

typedef struct {
    char *text;
    uint32_t length, goal;
} String;

// Seven in eight are up to 256 bytes, and one in 512 is up to 64 KiB.
static String begin(uint64_t *random) {
    uint32_t kind = below(random, 512), most = kind == 0 ? 65536 : kind < 64 ? 4096 : 256;
    return (String){NULL, 0, 1 + below(random, most)};
}

static void resize(String *string, uint32_t length) {
    string->text = present(realloc(string->text, length + 1));
    string->text[string->length = length] = 0;
}

static void *work(void *seed) {
    uint64_t random = (uintptr_t)seed, sum = 0;
    char letters[2 * LONGEST_PIECE];
    for (size_t i = 0; i < sizeof letters; i++) letters[i] = 'a' + below(&random, 26);
    String strings[STRINGS];
    for (int i = 0; i < STRINGS; i++) strings[i] = begin(&random);

    for (long left = pieces; left > 0; left--) {
        String *string = &strings[below(&random, STRINGS)];
        uint32_t end = string->length, piece = 1 + below(&random, LONGEST_PIECE);
        resize(string, end + piece);
        memcpy(string->text + end, letters + below(&random, LONGEST_PIECE), piece);
        if (string->length < string->goal) continue;
        sum = sum * 31 + string->text[below(&random, string->length)];
        if (below(&random, 4) == 0) {
            resize(string, string->length / 2);
        } else {
            free(string->text);
            *string = begin(&random);
        }
    }
    for (int i = 0; i < STRINGS; i++) free(strings[i].text);
    return (void *)sum;
}

int main(int argc, char **argv) {
    Scale scale = read_scale(argc, argv);
    pieces = pieces * scale.percent / 100;
    pthread_t threads[MAX_THREADS];
    uint64_t sum = 0;
    for (long i = 0; i < scale.threads; i++) threads[i] = start(work, (void *)i);
    for (long i = 0; i < scale.threads; i++) sum += finish(threads[i]);
    return report(sum);
}
