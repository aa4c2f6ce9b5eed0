/* Firmware for qemu's mps2-an386: runs the self-test, and reports its failures, timer ticks and stack depth. */
#include <stdint.h>

#include "model.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TIMER_CONTROL REGISTER(0x40000000)
#define TIMER_VALUE REGISTER(0x40000004)
#define TIMER_RELOAD REGISTER(0x40000008)
#define STACK_TOP 0x20400000
#define STACK_WORDS 1024
#define STACK_PATTERN 0xA5A5A5A5

static model_arena arena;

static void call_host(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print_number(uint32_t value) {
    char text[12], *start = text + 10;
    text[10] = ' ';
    text[11] = 0;
    do *--start = (char)('0' + value % 10);
    while (value /= 10);
    call_host(4, start);
}

void run_firmware(void) {
    volatile uint32_t *stack;
    uint32_t depth = STACK_WORDS, failure_count, ticks;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    REGISTER(0xE000ED88) |= 0xF << 20; /* enables the floating-point unit */
    for (int i = 1; i <= STACK_WORDS; i++) stack[-i] = STACK_PATTERN;
    TIMER_RELOAD = TIMER_VALUE = UINT32_MAX;
    TIMER_CONTROL = 1;
    failure_count = (uint32_t)model_run_self_test(&arena);
    ticks = UINT32_MAX - TIMER_VALUE;
    while (*(stack - depth) == STACK_PATTERN) depth--;
    print_number(failure_count);
    print_number(ticks);
    print_number(sizeof arena + 4 * depth);
    call_host(0x18, (void *)0x20026); /* exits */
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))STACK_TOP, run_firmware};
