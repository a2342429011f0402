/* Functions for the sandbox that mlua's safe interface cannot express. Scripts never see them.
 *
 * Safe Rust cannot hand a C function to Lua, but it can ask for a standard library. Rutile has no
 * use for Lua's `os`, so this file replaces `loslib.o`, and opening `os` gives these functions. */

#include <string.h>

#include "lua51.h"

/* Calls with many values ----------------------------------------------------------------------- */

/* mlua fails near 8,000 arguments or results, so many values cross as three: this mark, their
 * number, and a table. It is `PACKED` in `native.rs`. */
#define PACKED ((void *)1)

static int call_variadic(lua_State *L) {
    int count = lua_gettop(L);
    if (count > lua_tointeger(L, lua_upvalueindex(2))) {
        lua_createtable(L, count, 0);
        lua_insert(L, 1);
        for (int index = count; index > 0; index--) {
            lua_rawseti(L, 1, index);
        }
        lua_pushnumber(L, count);
        lua_insert(L, 1);
        lua_pushlightuserdata(L, PACKED);
        lua_insert(L, 1);
    }
    lua_rawgeti(L, lua_upvalueindex(1), 1);
    lua_insert(L, 1);
    if (lua_type(L, lua_upvalueindex(3)) != TYPE_NIL) {
        lua_pushvalue(L, lua_upvalueindex(3));
        lua_insert(L, 2);
    }
    lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    if (lua_touserdata(L, 1) != PACKED) {
        return lua_gettop(L);
    }
    /* The table is left alone on the stack, since Lua's limit counts what is there. */
    count = (int)lua_tointeger(L, 2);
    lua_insert(L, 1);
    lua_settop(L, 1);
    luaL_checkstack(L, count, "too many results");
    for (int index = 1; index <= count; index++) {
        lua_rawgeti(L, 1, index);
    }
    return count;
}

/* variadic(holder, most, first) makes a function that calls `holder[1]` with `first`, unless that
 * is nil, and then its own arguments, packed if there are more than `most`. A wrapper in Lua would
 * lose the script's line in a tail call such as `return redis.call(...)`. */
static int variadic(lua_State *L) {
    luaL_checktype(L, 1, TYPE_TABLE);
    lua_settop(L, 3);
    lua_pushcclosure(L, call_variadic, 3);
    return 1;
}

/* Noticing changes ----------------------------------------------------------------------------- */

/* The function at an index of the stack, or NULL if that is anything but a function in Lua. */
static const Closure *as_closure(lua_State *L, int index) {
    const Closure *closure = lua_type(L, index) == TYPE_FUNCTION ? lua_topointer(L, index) : NULL;
    return closure != NULL && !closure->is_c ? closure : NULL;
}

static const Closure *check_closure(lua_State *L, int index) {
    const Closure *closure = as_closure(L, index);
    if (closure == NULL) {
        luaL_argerror(L, index, "Lua function expected");
    }
    return closure;
}

typedef struct {
    const void *start;
    size_t size;
} Span;

/* Lua allows a function 60 upvalues, and counts them in a byte. */
#define MAX_SPANS 256

/* Lists the memory that holds a table's contents, or a function's upvalues. Returns the number of
 * spans, and adds their sizes to `total`. */
static int spans_of(lua_State *L, int index, Span *spans, size_t *total) {
    int count = 0;
    if (lua_type(L, index) == TYPE_TABLE) {
        const Table *table = lua_topointer(L, index);
        spans[count++] = (Span){&table->metatable, sizeof table->metatable};
        spans[count++] = (Span){&table->array_length, sizeof table->array_length};
        spans[count++] = (Span){table->nodes, sizeof(Node) << table->log2_node_count};
        if (table->array_length > 0) {
            spans[count++] = (Span){table->array, sizeof(Value) * (size_t)table->array_length};
        }
    } else {
        const Closure *closure = check_closure(L, index);
        for (; count < closure->upvalue_count; count++) {
            spans[count] = (Span){closure->upvalues[count]->value, sizeof(Value)};
        }
    }
    for (int span = 0; span < count; span++) {
        *total += spans[span].size;
    }
    return count;
}

/* image(object) copies the memory of a table or function into a userdata. */
static int image(lua_State *L) {
    Span spans[MAX_SPANS];
    size_t size = 0;
    spans_of(L, 1, spans, &size);
    char *copy = lua_newuserdata(L, size);
    /* The collector may have run meanwhile. It neither moves nor resizes what the spans cover,
     * except for an upvalue that still lives on a stack, so they are listed again. */
    int count = spans_of(L, 1, spans, &size);
    for (int span = 0; span < count; span++) {
        memcpy(copy, spans[span].start, spans[span].size);
        copy += spans[span].size;
    }
    return 1;
}

/* Whether the object below the top of the stack is as the image on top shows it. */
static int matches_image(lua_State *L) {
    Span spans[MAX_SPANS];
    size_t size = 0;
    int count = spans_of(L, -2, spans, &size);
    if (lua_type(L, -1) != TYPE_USERDATA || lua_objlen(L, -1) != size) {
        return 0;
    }
    const char *copy = lua_touserdata(L, -1);
    for (int span = 0; span < count; span++) {
        if (memcmp(copy, spans[span].start, spans[span].size) != 0) {
            return 0;
        }
        copy += spans[span].size;
    }
    return 1;
}

/* next_touched(objects, images, position) gives the next position in the list `objects` whose
 * object differs from `images[object]`, or nothing. An object can differ
 * and yet hold the same values, for instance after a table has grown. */
static int next_touched(lua_State *L) {
    luaL_checktype(L, 1, TYPE_TABLE);
    luaL_checktype(L, 2, TYPE_TABLE);
    for (int position = (int)luaL_checkinteger(L, 3) + 1;; position++) {
        lua_settop(L, 2);
        lua_rawgeti(L, 1, position);
        if (lua_type(L, -1) == TYPE_NIL) {
            return 0;
        }
        lua_pushvalue(L, -1);
        lua_rawget(L, 2);
        if (!matches_image(L)) {
            lua_pushnumber(L, position);
            return 1;
        }
    }
}

/* Looking into functions ----------------------------------------------------------------------- */

/* code_id(value) gives a key that all closures of the same code share, and their number of
 * upvalues. For anything but a function in Lua it gives nothing. */
static int code_id(lua_State *L) {
    const Closure *closure = as_closure(L, 1);
    if (closure == NULL) {
        return 0;
    }
    lua_pushlightuserdata(L, closure->prototype);
    lua_pushnumber(L, closure->upvalue_count);
    return 2;
}

/* upvalue_id(f, index) gives a key that is the same for all closures that share the variable. */
static int upvalue_id(lua_State *L) {
    const Closure *closure = check_closure(L, 1);
    ptrdiff_t index = luaL_checkinteger(L, 2);
    if (index < 1 || index > closure->upvalue_count) {
        luaL_argerror(L, 2, "no such upvalue");
    }
    lua_pushlightuserdata(L, closure->upvalues[index - 1]);
    return 1;
}

/* An instruction has its operation in the low 6 bits. A jump has its distance, plus a bias, in the
 * top 18. A return has one more than the number of its values in the top 9. */
#define OPERATION(instruction) ((instruction) & 63)
#define SET_UPVALUE 8
#define JUMP_BIAS 131071
#define JUMP(distance) (22u | (uint32_t)((distance) + JUMP_BIAS) << 14)
#define RETURN_NOTHING (30u | 1u << 23)

/* Lua's parser allows functions to nest 200 deep. */
static int has_assignment(const Prototype *prototype) {
    for (int index = 0; index < prototype->code_length; index++) {
        if (OPERATION(prototype->code[index]) == SET_UPVALUE) {
            return 1;
        }
    }
    for (int index = 0; index < prototype->child_count; index++) {
        if (has_assignment(prototype->children[index])) {
            return 1;
        }
    }
    return 0;
}

/* assigns_upvalues(f) tells whether `f`, or a function defined in it, assigns to any upvalue. */
static int assigns_upvalues(lua_State *L) {
    lua_pushboolean(L, has_assignment(check_closure(L, 1)->prototype));
    return 1;
}

static void set_number(lua_State *L, int key, double number) {
    lua_pushnumber(L, number);
    lua_rawseti(L, -2, key);
}

/* bytecode(f) gives four lists: the instructions, the constants, the first and last instruction of
 * each local variable's scope, and the number of upvalues of each function defined within. */
static int bytecode(lua_State *L) {
    const Prototype *prototype = check_closure(L, 1)->prototype;
    lua_createtable(L, prototype->code_length, 0);
    for (int index = 0; index < prototype->code_length; index++) {
        set_number(L, index + 1, prototype->code[index]);
    }
    lua_createtable(L, prototype->constant_count, 0);
    for (int index = 0; index < prototype->constant_count; index++) {
        *L->top++ = prototype->constants[index];
        lua_rawseti(L, -2, index + 1);
    }
    lua_createtable(L, 2 * prototype->local_count, 0);
    for (int index = 0; index < prototype->local_count; index++) {
        set_number(L, 2 * index + 1, prototype->locals[index].start + 1);
        set_number(L, 2 * index + 2, prototype->locals[index].end);
    }
    lua_createtable(L, prototype->child_count, 0);
    for (int index = 0; index < prototype->child_count; index++) {
        set_number(L, index + 1, prototype->children[index]->upvalue_count);
    }
    return 4;
}

/* run_part(f, first, last) is `pcall(f)`, but runs only the instructions from `first` to `last`,
 * counted from 1. They must be whole statements that use no local variable from outside. While
 * they run, the function starts with a jump to them, and a return follows them. */
static int run_part(lua_State *L) {
    const Prototype *prototype = check_closure(L, 1)->prototype;
    ptrdiff_t first = luaL_checkinteger(L, 2);
    ptrdiff_t last = luaL_checkinteger(L, 3);
    if (first < 1 || first > last || last >= prototype->code_length || first > JUMP_BIAS) {
        lua_pushboolean(L, 0);
        return 1;
    }
    uint32_t *code = prototype->code;
    uint32_t at_start = code[0];
    uint32_t after_part = code[last];
    lua_settop(L, 1);
    lua_pushboolean(L, 1);
    lua_pushvalue(L, 1);
    if (first > 1) {
        code[0] = JUMP(first - 2);
    }
    code[last] = RETURN_NOTHING;
    int failed = lua_pcall(L, 0, LUA_MULTRET, 0);
    code[0] = at_start;
    code[last] = after_part;
    if (failed) {
        lua_pushboolean(L, 0);
        return 1;
    }
    return lua_gettop(L) - 1;
}

/* The library ---------------------------------------------------------------------------------- */

static void add(lua_State *L, const char *name, lua_CFunction function) {
    lua_pushcclosure(L, function, 0);
    lua_setfield(L, -2, name);
}

/* Gives Lua's `debug` library, with the functions above added. */
int luaopen_os(lua_State *L) {
    luaopen_debug(L);
    add(L, "assigns_upvalues", assigns_upvalues);
    add(L, "bytecode", bytecode);
    add(L, "code_id", code_id);
    add(L, "image", image);
    add(L, "next_touched", next_touched);
    add(L, "run_part", run_part);
    add(L, "upvalue_id", upvalue_id);
    add(L, "variadic", variadic);
    return 1;
}
