-- Builds what scripts see, from Lua's own libraries and from the functions written in Rust.
--
-- Scripts reach every shared table only through an empty proxy that refuses writes. Functions that
-- could write past a proxy, catch a halt, or run long without an instruction are wrapped.

local core, api, libraries, Library = ...

local error, next, pairs, select, tonumber, type = error, next, pairs, select, tonumber, type
local pcall, xpcall, rawget, rawset, setmetatable = pcall, xpcall, rawget, rawset, setmetatable
local collectgarbage, unpack = collectgarbage, unpack
local concat, insert, remove, sort = table.concat, table.insert, table.remove, table.sort
local create, resume, sub = coroutine.create, coroutine.resume, string.sub
local halted, locate, recover, tick = core.halted, core.locate, core.recover, core.tick

local MAX_INT = 2 ^ 31 - 1
-- Lua's own limit on the values that a C function returns.
local MAX_RESULTS = 8000
-- A table with holes can claim a length far beyond what fits in memory.
local MAX_SHIFT = 2 ^ 26
-- A C function that handles no more elements than this is over quickly.
local FEW = 256

local function merge(...)
  local all = {}
  for _, part in ipairs({ ... }) do
    for name, value in next, part do all[name] = value end
  end
  return all
end

local words = string.gmatch

local function pick(from, names)
  local picked = {}
  for name in words(names, "%S+") do picked[name] = assert(from[name], name) end
  return picked
end

-- Read-only tables ------------------------------------------------------------------------------

local READ_ONLY = "Attempt to modify a readonly table"
-- What each proxy stands for.
local contents = {}

local function refuse() error(READ_ONLY, 2) end

local function protect(real)
  local proxy = setmetatable({}, { __index = real, __newindex = refuse, __metatable = false })
  contents[proxy] = real
  return proxy
end

local STRICT = {
  __index = function(_, name)
    if type(name) ~= "string" and type(name) ~= "number" then
      error("Second argument to luaProtectedTableError must be a string or number", 2)
    end
    error("Script attempted to access nonexistent global variable '" .. name .. "'", 2)
  end,
}

local globals = {}
local globals_meta = { __newindex = refuse, __metatable = protect({ __index = globals }) }
setmetatable(globals, globals_meta)

local function show(real)
  globals_meta.__index, contents[globals] = real, real
end

local base = pick(_G, "_VERSION assert error gcinfo ipairs rawequal select")
base = merge(base, pick(_G, "tonumber tostring type"), { _G = globals })

-- A proxy hides its metatable behind `false`, where Redis's tables have none.
function base.getmetatable(...)
  local metatable = getmetatable(...)
  if metatable == false and contents[(...)] then return nil end
  return metatable
end

local function next_through(t, key) return next(contents[t] or t, key) end
base.next = next_through

function base.pairs(t)
  if contents[t] then return next_through, t, nil end
  return pairs(t)
end

function base.rawget(t, ...) return rawget(contents[t] or t, ...) end

function base.rawset(t, ...)
  if contents[t] then error(READ_ONLY, 0) end
  return rawset(t, ...)
end

function base.setmetatable(t, ...)
  if contents[t] then error(READ_ONLY, 0) end
  return setmetatable(t, ...)
end

-- Catching errors. `recover` raises again if the script has been halted -------------------------

local function settle(ok, ...)
  if ok then return true, ... end
  return false, recover((...))
end

local function settle_as_text(ok, ...)
  if ok then return true, ... end
  local caught = recover((...))
  local text = type(caught) == "table" and rawget(caught, "err")
  if type(text) == "string" or type(text) == "number" then return false, text end
  return false, caught
end

local function rethrow(ok, ...)
  if ok then return ... end
  error(recover((...)), 0)
end

function base.pcall(...) return settle_as_text(pcall(...)) end

function base.xpcall(body, handler)
  return settle(xpcall(body, function(caught)
    -- After a halt the hook is off, so the script's handler could run for ever.
    if halted() then return caught end
    return handler(recover(caught))
  end))
end

local coroutines = pick(coroutine, "running status yield")

local function spawn(body)
  core.note_coroutine()
  return create(body)
end
coroutines.create = spawn

function coroutines.resume(...) return settle(resume(...)) end

function coroutines.wrap(body)
  local thread = spawn(body)
  return function(...) return rethrow(resume(thread, ...)) end
end

-- Loading and collecting ------------------------------------------------------------------------

base.loadstring = core.compile

-- The text is gathered first: Lua's parser is not safe from a reader that collects garbage.
function base.load(reader, name)
  if type(reader) ~= "function" then
    error("bad argument #1 to 'load' (function expected, got " .. type(reader) .. ")")
  end
  local pieces = {}
  while true do
    local ok, piece = settle(pcall(reader))
    if not ok then return nil, piece end
    if piece == nil or piece == "" then return core.compile(concat(pieces), name or "=(load)") end
    if type(piece) ~= "string" and type(piece) ~= "number" then
      return nil, "reader function must return a string"
    end
    pieces[#pieces + 1] = piece
  end
end

local COLLECTS = { collect = true, count = true, step = true }
-- These would outlive the script, so they only answer.
local TUNES = { stop = 0, restart = 0, setpause = 200, setstepmul = 200 }

function base.collectgarbage(option, size)
  if TUNES[option] then return TUNES[option] end
  if option ~= nil and not COLLECTS[option] then
    error("bad argument #1 to 'collectgarbage' (invalid option '" .. tostring(option) .. "')")
  end
  tick()
  return collectgarbage(option, size)
end

-- Tables ----------------------------------------------------------------------------------------

local function is_int(number) return number > -MAX_INT and number < MAX_INT end

-- Lua's own overflows on a wide range, and then writes past its stack.
function base.unpack(t, first, last)
  if first == nil and last == nil then return unpack(t) end
  if type(t) == "table" then
    local from, to = tonumber(first) or 1, tonumber(last) or #t
    if not (is_int(from) and is_int(to) and to - from < MAX_RESULTS) then
      error("too many results to unpack")
    end
  end
  -- Each argument takes the place of a result.
  if last == nil then return unpack(t, first) end
  return unpack(t, first, last)
end

local tables = pick(table, "concat getn maxn setn")

function tables.foreach(t, visit) return table.foreach(contents[t] or t, visit) end

local function check_shift(t, position)
  position = tonumber(position)
  if not position or type(t) ~= "table" then return end
  if not (is_int(position) and #t - position < MAX_SHIFT) then error("position out of bounds") end
  if #t - position > FEW then tick() end
end

function tables.insert(t, ...)
  if contents[t] then error(READ_ONLY, 0) end
  if select("#", ...) == 2 then check_shift(t, (...)) end
  return insert(t, ...)
end

function tables.remove(t, position)
  if position ~= nil then check_shift(t, position) end
  return remove(t, position)
end

function tables.foreachi(t, visit)
  for index = 1, table.getn(t) do
    local result = visit(index, rawget(t, index))
    if result ~= nil then return result end
  end
end

local function ascending(a, b) return a < b end

-- One comparison of such strings can take milliseconds, and counts as one instruction.
local LONG_STRING_BYTES = 4096

local function has_long_string(t)
  for index = 1, #t do
    local item = rawget(t, index)
    if type(item) == "string" and #item > LONG_STRING_BYTES then return true end
  end
end

local function ascending_slowly(a, b)
  tick()
  return a < b
end

-- A long sort compares in Lua, where the hook runs.
function tables.sort(t, less)
  if less == nil and type(t) == "table" and has_long_string(t) then return sort(t, ascending_slowly) end
  if type(t) ~= "table" or #t <= FEW then return sort(t, less) end
  if less == nil then return sort(t, ascending) end
  if type(less) ~= "function" then return sort(t, less) end
  return sort(t, function(a, b) return less(a, b) end)
end

-- Strings. Lua's matcher cannot be interrupted and overflows the stack, so ours replaces it ------

local strings = libraries.string
local search, replace, check = strings.search, strings.replace, strings.check

function string.gmatch(text, pattern)
  text, pattern = check(text, pattern)
  local from = 1
  local function advance(first, last, ...)
    if not first then return end
    from = (last < first and first or last) + 1
    return ...
  end
  return function() return advance(search(text, pattern, from, false)) end
end

local function apply(replacement, first, last, ...)
  if not first then return end
  if type(replacement) == "table" then return first, last, replacement[(...)] end
  return first, last, (replacement(...))
end

function string.gsub(text, pattern, replacement, most)
  if type(replacement) ~= "function" and type(replacement) ~= "table" then
    return replace(text, pattern, replacement, most)
  end
  text, pattern, most = check(text, pattern, nil, most)
  local pieces, count, copied, from = {}, 0, 0, 1
  while count < most do
    local first, last, value = apply(replacement, search(text, pattern, from, true))
    if not first then break end
    if value then
      if type(value) ~= "string" and type(value) ~= "number" then
        error("invalid replacement value (a " .. type(value) .. ")")
      end
      pieces[#pieces + 1] = sub(text, copied + 1, first - 1)
      pieces[#pieces + 1] = value
      copied = last
    end
    count, from = count + 1, (last < first and first or last) + 1
    if sub(pattern, 1, 1) == "^" then break end
  end
  pieces[#pieces + 1] = sub(text, copied + 1)
  return concat(pieces), count
end

string.find, string.match, string.rep = strings.find, strings.match, strings.rep
string.gfind = string.gmatch

-- The libraries ---------------------------------------------------------------------------------

base.bit = protect(libraries.bit)
base.cjson = protect(libraries.cjson)
base.cmsgpack = protect(libraries.cmsgpack)
base.coroutine = protect(coroutines)
base.math = protect(merge(math, libraries.math))
base.os = protect(libraries.os)
base.string = protect(string)
base.struct = protect(libraries.struct)
base.table = protect(tables)
getmetatable("").__metatable = protect({ __index = base.string })

-- The `redis` table -----------------------------------------------------------------------------

local anytime = merge(
  pick(api, "log REDIS_VERSION REDIS_VERSION_NUM"),
  { LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3 }
)

local function_api = merge(
  anytime,
  pick(api, "call pcall acl_check_cmd error_reply status_reply sha1hex setresp set_repl"),
  { REPL_NONE = 0, REPL_AOF = 1, REPL_SLAVE = 2, REPL_REPLICA = 2, REPL_ALL = 3 }
)

local script_api = merge(function_api, {
  breakpoint = function() return false end,
  debug = function() end,
  replicate_commands = function() return true end,
})

-- While a library loads for its first call on this thread, the callbacks that it has registered.
local callbacks

local library_api = merge(anytime, {
  register_function = function(...)
    if not callbacks then return core.declare(...) end
    local named, callback = ...
    if not callback then
      for _, value in next, named do
        if type(value) == "function" then callback = value end
      end
    end
    callbacks[#callbacks + 1] = callback
  end,
})

local function strict(real) return setmetatable(real, STRICT) end

local for_scripts = strict(merge(base, { redis = protect(script_api) }))
local for_functions = strict(merge(base, { redis = protect(function_api) }))
local for_libraries = strict({ redis = protect(strict(library_api)) })

-- The ways in -----------------------------------------------------------------------------------

local function note(caught)
  if not halted() then locate() end
  return caught
end

local function clear(ok, result)
  for_scripts.KEYS, for_scripts.ARGV, callbacks = nil, nil, nil
  return ok, result
end

-- The shared tables and functions. They are no part of a library that refers to them.
local is_builtin = { [globals] = true }
for proxy, real in next, contents do
  is_builtin[proxy] = true
  for _, value in next, real do is_builtin[value] = true end
end

-- The libraries that this thread has loaded, by their chunks.
local loaded = {}
-- From the start of a call until its changes are undone: the library, and the callback.
local unsettled, called

local function call_function(chunk, index, keys, arguments)
  if unsettled then
    unsettled:recover()
    unsettled = nil
  end
  if not loaded[chunk] then
    callbacks = {}
    show(for_libraries)
    chunk()
    loaded[chunk] = Library.new(callbacks, is_builtin)
  end
  callbacks = nil
  unsettled, called = loaded[chunk], loaded[chunk].callbacks[index + 1]
  show(for_functions)
  return called(keys, arguments)
end

local function run(chunk, index, keys, arguments)
  if index then
    called = nil
    return clear(xpcall(function() return call_function(chunk, index, keys, arguments) end, note))
  end
  for_scripts.KEYS, for_scripts.ARGV, callbacks = keys, arguments, nil
  show(for_scripts)
  return clear(xpcall(chunk, note))
end

local function settle_library(judges)
  if not called then return nil end
  local name = unsettled:settle(called, judges)
  unsettled = nil
  return name
end

local function declare(chunk)
  callbacks = nil
  show(for_libraries)
  return clear(xpcall(chunk, note))
end

-- Whatever is compiled from here on gets the proxy as its globals.
setfenv(0, globals)
return run, settle_library, declare
