/* Functions for the sandbox that mlua's safe interface cannot express. Scripts never see them.
 *
 * Safe Rust cannot hand a C function to Lua, but it can ask for a standard library. Rutile has no
 * use for Lua's `os`, so this file replaces `loslib.o`, and opening `os` gives these functions. */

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

/* The library ---------------------------------------------------------------------------------- */

static void add(lua_State *L, const char *name, lua_CFunction function) {
    lua_pushcclosure(L, function, 0);
    lua_setfield(L, -2, name);
}

/* Gives Lua's `debug` library, with the functions above added. */
int luaopen_os(lua_State *L) {
    luaopen_debug(L);
    add(L, "variadic", variadic);
    return 1;
}
