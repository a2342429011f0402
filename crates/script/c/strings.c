/* The table in which Lua keeps one copy of each string. This file replaces Lua's `lstring.o`, and
 * so it defines all three functions of that object.
 *
 * Lua's own hash samples at most 32 bytes of a string. Long strings that differ elsewhere then
 * share one chain, and making n of them takes n * n comparisons. Ours reads every byte. */

#include <limits.h>
#include <string.h>

#include "lua51.h"

/* Up to this length a string has the hash that it has in Redis, so `pairs` and `cjson.encode`
 * visit such keys in the same order. That hash takes one byte at a time, which is slow for the
 * long strings that are values and hardly ever keys. */
#define MAX_SHORT_BYTES 256

/* The collector has two whites, which take turns to mean "not reached, and about to be freed". */
#define BOTH_WHITES 3
/* The collector's phase in which it walks the chains. */
#define SWEEPING_STRINGS 2

static unsigned int hash_short(const unsigned char *bytes, size_t length) {
    unsigned int hash = (unsigned int)length;
    while (length > 0) {
        hash ^= (hash << 5) + (hash >> 2) + bytes[--length];
    }
    return hash;
}

/* Each step can be undone, so a difference in one word is never lost. */
static uint64_t mix(uint64_t state, uint64_t word) {
    /* 2^64 divided by the golden ratio. */
    const uint64_t odd = 0x9E3779B97F4A7C15u;
    state = (state ^ word) * odd;
    return (state ^ state >> 32) * odd;
}

static uint64_t word_at(const unsigned char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Four words are mixed side by side, which the processor overlaps. */
static unsigned int hash_long(const unsigned char *bytes, size_t length) {
    enum { LANES = 4, BLOCK_BYTES = LANES * sizeof(uint64_t) };
    uint64_t lanes[LANES] = {1, 2, 3, 4};
    uint64_t hash = length;
    size_t at = 0;
    for (; length - at >= BLOCK_BYTES; at += BLOCK_BYTES) {
        lanes[0] = mix(lanes[0], word_at(bytes + at));
        lanes[1] = mix(lanes[1], word_at(bytes + at + 8));
        lanes[2] = mix(lanes[2], word_at(bytes + at + 16));
        lanes[3] = mix(lanes[3], word_at(bytes + at + 24));
    }
    for (; at < length; at++) {
        hash = mix(hash, bytes[at]);
    }
    for (int lane = 0; lane < LANES; lane++) {
        hash = mix(hash, lanes[lane]);
    }
    return (unsigned int)(hash >> 32);
}

static void push(Object **chain, Object *object) {
    object->next = *chain;
    *chain = object;
}

/* Spreads the strings over another number of chains. */
void luaS_resize(lua_State *L, int chain_count) {
    Global *global = L->global;
    if (global->collector_phase == SWEEPING_STRINGS) {
        return;
    }
    if ((size_t)chain_count > SIZE_MAX / sizeof(Object *)) {
        luaM_toobig(L);
    }
    size_t size = (size_t)chain_count * sizeof(Object *);
    Object **chains = memset(luaM_realloc_(L, NULL, 0, size), 0, size);
    Object **old_chains = global->strings.chains;
    size_t old_count = (size_t)global->strings.chain_count;
    for (size_t index = 0; index < old_count; index++) {
        while (old_chains[index] != NULL) {
            Object *moved = old_chains[index];
            old_chains[index] = moved->next;
            push(&chains[((String *)moved)->hash & (unsigned int)(chain_count - 1)], moved);
        }
    }
    global->strings.chains = chains;
    global->strings.chain_count = chain_count;
    luaM_realloc_(L, old_chains, old_count * sizeof(Object *), 0);
}

/* Allocates an object that `length` bytes follow. The caller links it into a list. */
static void *new_object(lua_State *L, unsigned char type, size_t header_size, size_t length) {
    if (length > SIZE_MAX / 2) {
        luaM_toobig(L);
    }
    Object *object = luaM_realloc_(L, NULL, 0, header_size + length);
    object->type = type;
    object->marks = L->global->current_white & BOTH_WHITES;
    return object;
}

/* Finds or makes the string with these bytes. Every string in Lua comes from here. */
String *luaS_newlstr(lua_State *L, const char *text, size_t length) {
    Global *global = L->global;
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned int hash =
        length <= MAX_SHORT_BYTES ? hash_short(bytes, length) : hash_long(bytes, length);
    int chain_count = global->strings.chain_count;
    Object **chain = &global->strings.chains[hash & (unsigned int)(chain_count - 1)];

    for (Object *object = *chain; object != NULL; object = object->next) {
        String *known = (String *)object;
        if (known->hash != hash || known->length != length) {
            continue;
        }
        if (length == 0 || memcmp(known + 1, bytes, length) == 0) {
            /* The collector may have found it unused, and not have freed it yet. */
            if (known->marks & ~global->current_white & BOTH_WHITES) {
                known->marks ^= BOTH_WHITES;
            }
            return known;
        }
    }

    String *string = new_object(L, TYPE_STRING, sizeof(String) + 1, length);
    string->keyword = 0;
    string->hash = hash;
    string->length = length;
    char *copy = (char *)(string + 1);
    if (length > 0) {
        memcpy(copy, bytes, length);
    }
    copy[length] = '\0';
    push(chain, (Object *)string);
    if (++global->strings.count > (uint32_t)chain_count && chain_count <= INT_MAX / 2) {
        luaS_resize(L, chain_count * 2);
    }
    return string;
}

/* Makes a userdata. The collector expects all of them right after the main thread in its list. */
Userdata *luaS_newudata(lua_State *L, size_t length, void *environment) {
    Userdata *userdata = new_object(L, TYPE_USERDATA, sizeof(Userdata), length);
    userdata->metatable = NULL;
    userdata->environment = environment;
    userdata->length = length;
    push(&L->global->main_thread->next, (Object *)userdata);
    return userdata;
}
