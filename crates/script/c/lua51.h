/* What our C code needs to know about Lua 5.1.5: some functions, and how its objects are laid out.
 *
 * The crate that builds Lua does not pass its headers on, so these are declared here. Lua 5.1 has
 * had its last release, so they will not change. A structure that we never allocate or index ends
 * after the last field that we use. */

#ifndef RUTILE_LUA51_H
#define RUTILE_LUA51_H

#include <stddef.h>
#include <stdint.h>

enum { TYPE_NIL = 0, TYPE_STRING = 4, TYPE_TABLE = 5, TYPE_FUNCTION = 6, TYPE_USERDATA = 7 };

/* Every object that the collector manages starts with these fields. */
#define OBJECT_HEADER    \
    struct Object *next; \
    unsigned char type;  \
    unsigned char marks

typedef struct Object {
    OBJECT_HEADER;
} Object;

typedef struct {
    union {
        void *pointer;
        double number;
    } payload;
    int type;
} Value;

/* Lua aligns the bytes that follow a string or a userdata as it does this type. */
typedef union {
    double number;
    void *pointer;
    long integer;
} Aligned;

/* The text follows, with a zero byte after it. */
typedef union {
    Aligned alignment;
    struct {
        OBJECT_HEADER;
        unsigned char keyword;
        unsigned int hash;
        size_t length;
    };
} String;

typedef union {
    Aligned alignment;
    struct {
        OBJECT_HEADER;
        void *metatable;
        void *environment;
        size_t length;
    };
} Userdata;

/* An entry in the hashed part of a table. */
typedef struct {
    Value value;
    struct {
        union {
            void *pointer;
            double number;
        } payload;
        int type;
        void *next;
    } key;
} Node;

typedef struct {
    OBJECT_HEADER;
    unsigned char absent_metamethods;
    unsigned char log2_node_count;
    void *metatable;
    Value *array;
    Node *nodes;
    Node *last_free;
    Object *gray_list;
    int array_length;
} Table;

/* A local variable is in scope from the instruction at `start` to the one before `end`. */
typedef struct {
    String *name;
    int start;
    int end;
} Local;

/* The compiled code of a function. */
typedef struct Prototype {
    OBJECT_HEADER;
    Value *constants;
    uint32_t *code;
    struct Prototype **children;
    int *lines;
    Local *locals;
    String **upvalue_names;
    String *source;
    int upvalue_name_count;
    int constant_count;
    int code_length;
    int line_count;
    int child_count;
    int local_count;
    int first_line;
    int last_line;
    Object *gray_list;
    unsigned char upvalue_count;
} Prototype;

/* A variable that closures have captured. */
typedef struct {
    OBJECT_HEADER;
    Value *value;
} Upvalue;

/* The last two fields exist only in a function that is written in Lua. */
typedef struct {
    OBJECT_HEADER;
    unsigned char is_c;
    unsigned char upvalue_count;
    Object *gray_list;
    void *environment;
    Prototype *prototype;
    Upvalue *upvalues[];
} Closure;

/* What all coroutines of an interpreter share. */
typedef struct {
    /* The table of all strings: a power of two of chains. */
    struct {
        Object **chains;
        uint32_t count;
        int chain_count;
    } strings;
    void (*allocator)(void);
    void *allocator_data;
    unsigned char current_white;
    unsigned char collector_phase;
    int next_chain_to_sweep;
    void *collector_lists[6];
    struct {
        char *bytes;
        size_t length;
        size_t capacity;
    } buffer;
    size_t collector_sizes[4];
    int collector_pace[2];
    void (*panic)(void);
    Value registry;
    Object *main_thread;
} Global;

typedef struct {
    OBJECT_HEADER;
    unsigned char status;
    Value *top;
    Value *base;
    Global *global;
} lua_State;

/* Lua's allocator, which raises an error when it fails, and the error for an absurd size. */
void *luaM_realloc_(lua_State *L, void *block, size_t old_size, size_t new_size);
void *luaM_toobig(lua_State *L);

/* From Lua's public interface. */
#define LUA_MULTRET (-1)
#define lua_upvalueindex(index) (-10002 - (index))
typedef int (*lua_CFunction)(lua_State *L);
void lua_call(lua_State *L, int arguments, int results);
void lua_createtable(lua_State *L, int array_length, int node_count);
int lua_gettop(lua_State *L);
void lua_insert(lua_State *L, int index);
void *lua_newuserdata(lua_State *L, size_t size);
size_t lua_objlen(lua_State *L, int index);
int lua_pcall(lua_State *L, int arguments, int results, int handler);
void lua_pushboolean(lua_State *L, int truth);
void lua_pushcclosure(lua_State *L, lua_CFunction function, int upvalues);
void lua_pushlightuserdata(lua_State *L, void *pointer);
void lua_pushnumber(lua_State *L, double number);
void lua_pushvalue(lua_State *L, int index);
void lua_rawget(lua_State *L, int table);
void lua_rawgeti(lua_State *L, int table, int key);
void lua_rawseti(lua_State *L, int table, int key);
void lua_setfield(lua_State *L, int table, const char *key);
void lua_settop(lua_State *L, int index);
ptrdiff_t lua_tointeger(lua_State *L, int index);
const void *lua_topointer(lua_State *L, int index);
void *lua_touserdata(lua_State *L, int index);
int lua_type(lua_State *L, int index);
int luaL_argerror(lua_State *L, int index, const char *reason);
ptrdiff_t luaL_checkinteger(lua_State *L, int index);
void luaL_checkstack(lua_State *L, int slots, const char *reason);
void luaL_checktype(lua_State *L, int index, int type);
int luaopen_debug(lua_State *L);

#endif
