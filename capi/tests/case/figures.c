/* glibc's functions for statistics tell the truth, in glibc's own formats. */

#include "case.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/* The figure, in bytes, follows 100 MiB of blocks as they come and go. */
static void follows_the_blocks(double (*in_use)(void)) {
    const size_t sizes[] = {KIB, 10 * MIB, 50 * MIB};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        double before = in_use();
        void **blocks = fill_many(100 * MIB / sizes[i], sizes[i]);
        double mib = (in_use() - before) / MIB;
        CHECK(mib >= 100 && mib < 105);
        free_many(blocks, 100 * MIB / sizes[i]);
        free(blocks);
        CHECK(in_use() < before + MIB);
    }
}

static double by_mallinfo2(void) {
    struct mallinfo2 info = mallinfo2();
    CHECK(info.arena == info.uordblks + info.fordblks && info.keepcost <= info.fordblks);
    return info.uordblks + info.hblkhd;
}

static double by_mallinfo(void) {
    struct mallinfo info = mallinfo();
    return info.uordblks + info.hblkhd;
}

CASE(mallinfo_counts, DEFAULTS) {
    follows_the_blocks(by_mallinfo2);
    follows_the_blocks(by_mallinfo);
    taken(5 * GIB);
    CHECK(by_mallinfo2() >= 5 * GIB);
}

static char text[16 * KIB];

static double number_after(const char *start, const char *words) {
    const char *found = strstr(start, words);
    CHECK(found);
    return atof(found + strlen(words));
}

/* Programs catch its output by giving `stderr` another stream. */
static double by_malloc_stats(void) {
    FILE *real = stderr;
    stderr = fmemopen(text, sizeof text, "w");
    malloc_stats();
    fclose(stderr);
    stderr = real;
    const char *total = strstr(text, "\nTotal (incl. mmap):\n");
    CHECK(total && strncmp(text, "Arena ", 6) == 0);
    double in_use = number_after(total, "in use bytes     =");
    CHECK(number_after(total, "system bytes     =") >= in_use);
    return in_use;
}

CASE(malloc_stats_counts, DEFAULTS) {
    follows_the_blocks(by_malloc_stats);
}

static double by_malloc_info(void) {
    FILE *stream = fmemopen(text, sizeof text, "w");
    CHECK(malloc_info(1, stream) == EINVAL && malloc_info(0, stream) == 0 && !fclose(stream));
    const char *total = strstr(text, "</heap>\n<total");
    CHECK(total && strstr(text, "<malloc version=\"1\">\n<heap nr=") == text && strstr(total, "</malloc>\n"));
#define SIZE(element) number_after(strstr(total, element), "size=\"")
    return SIZE("<system type=\"current\"") + SIZE("<total type=\"mmap\"") - SIZE("<total type=\"fast\"") -
           SIZE("<total type=\"rest\"");
}

CASE(malloc_info_counts, DEFAULTS) {
    follows_the_blocks(by_malloc_info);
}
