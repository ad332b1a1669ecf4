// THREADS producers only allocate, and as many consumers only free. Blocks of 64 bytes pass between
// them in batches, through one bounded queue.
#include "workload.h"

enum { BLOCKS = 4096, SIZE = 64, DEPTH = 100 };

typedef struct {
    uint64_t *blocks[BLOCKS];
} Batch;

// For each thread.
static long batches = 3500;

static Batch *queue[DEPTH];
static long pushed, popped;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_room = PTHREAD_COND_INITIALIZER, has_work = PTHREAD_COND_INITIALIZER;

static void push(Batch *batch) {
    pthread_mutex_lock(&lock);
    while (pushed - popped == DEPTH) pthread_cond_wait(&has_room, &lock);
    queue[pushed++ % DEPTH] = batch;
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&has_work);
}

static Batch *pop(void) {
    pthread_mutex_lock(&lock);
    while (pushed == popped) pthread_cond_wait(&has_work, &lock);
    Batch *batch = queue[popped++ % DEPTH];
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&has_room);
    return batch;
}

static void *produce(void *unused) {
    for (long done = 0; done < batches; done++) {
        Batch *batch = present(malloc(sizeof *batch));
        for (long i = 0; i < BLOCKS; i++) {
            uint64_t *block = batch->blocks[i] = present(malloc(SIZE));
            for (size_t word = 0; word < SIZE / sizeof *block; word++) block[word] = done + i;
        }
        push(batch);
    }
    return unused;
}

static void *consume(void *unused) {
    (void)unused;
    uint64_t sum = 0;
    for (long done = 0; done < batches; done++) {
        Batch *batch = pop();
        for (long i = 0; i < BLOCKS; i++) {
            sum += *batch->blocks[i];
            free(batch->blocks[i]);
        }
        free(batch);
    }
    return (void *)sum;
}

int main(int argc, char **argv) {
    Scale scale = read_scale(argc, argv);
    batches = batches * scale.percent / 100;
    pthread_t threads[2 * MAX_THREADS];
    uint64_t sum = 0;
    for (long i = 0; i < 2 * scale.threads; i++) threads[i] = start(i % 2 ? consume : produce, NULL);
    for (long i = 0; i < 2 * scale.threads; i++) sum += finish(threads[i]);
    return report(sum);
}
