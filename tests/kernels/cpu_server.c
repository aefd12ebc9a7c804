// Runs programs on the core that it is linked with, for a Python process of another instruction set.
//
// Both map the file whose descriptor is the argument. All messages are 8-byte words:
//
//     out, once   the mapping's address, shoal_panel(), shoal_bf16_dot()
//     in          a program's address, its op count, threads
//     out         what shoal_run returned
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int shoal_run(const void *ops, int64_t op_count, int64_t threads);
int shoal_panel(void);
int shoal_bf16_dot(void);

int main(int argc, char **argv) {
    const int file = atoi(argv[1]);
    void *memory = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) {
        perror("mmap");
        return 1;
    }
    setbuf(stdout, NULL);
    int64_t words[3] = {(int64_t)memory, shoal_panel(), shoal_bf16_dot()};
    fwrite(words, sizeof words, 1, stdout);
    while (fread(words, sizeof words, 1, stdin)) {
        const int64_t status = shoal_run((const void *)words[0], words[1], words[2]);
        fwrite(&status, sizeof status, 1, stdout);
    }
    return 0;
}
