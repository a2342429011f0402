-- Finds out whether a function of a library can read a value that an earlier call has left.
--
-- It follows every path from the start of each callback, and into the functions that it uses. A
-- path is safe once it has overwritten the value. One that may read the value first is unsafe,
-- unless it does so in a self-contained statement, such as `if not t then t = {1, 2} end` or a loop
-- that empties a table. Those statements are collected, for the caller to try out.

local Snapshot = ...

local VALUE, METATABLE, ALL_KEYS = Snapshot.VALUE, Snapshot.METATABLE, Snapshot.ALL_KEYS

-- What a function does with the value: it may read it, overwrites it on every path, or neither.
local READS, OVERWRITES, NEITHER = "reads", "overwrites", "neither"

local Search = {}
Search.__index = Search

-- Whether code that holds `value`, and may do anything with it, can read the leftover.
function Search:may_read_through(value)
  local queue, seen = { value }, {}
  for _, object in ipairs(queue) do
    if self.reaching[object] and not seen[object] then
      seen[object] = true
      if rawequal(object, self.place) then return true end
      if type(object) == "function" then
        if self:effect_of(object) == READS then return true end
      else
        for _, child in ipairs(self.snapshot.children[object]) do queue[#queue + 1] = child end
      end
    end
  end
  return false
end

-- The effect of the instruction at `at`, which loads a variable, and of the use that is made of
-- it. With OVERWRITES comes the position of the instruction that does so.
function Search:effect_of_load(code, at, variable)
  if variable == self.place then return READS end
  if not self.reaching[variable] then return NEITHER end
  local value, register = self.snapshot.saved[variable][VALUE], code[at].a
  if code[at].is_capture then return self:may_read_through(value) and READS or NEITHER end

  -- Follow a path of constant keys, as in `module.helpers.format`.
  while type(value) == "table" and self.reaching[value] do
    local step = code[at + 1]
    local is_constant, key = code:constant(step.c)
    local is_step = step.name == "GETTABLE" and step.a == register and step.b == register
    if not (is_step and is_constant) then break end
    local may_be_leftover = self.key == ALL_KEYS or self.key == METATABLE or rawequal(self.key, key)
    if rawequal(value, self.place) and may_be_leftover then return READS end
    value, at = self.snapshot.saved[value][key], at + 1
  end
  if not self.reaching[value] then return NEITHER end

  local used_at = code:consumer(at)
  local use = used_at and code[used_at].a == register and code[used_at]
  if use and use.name == "SETTABLE" and type(value) == "table" and self.key ~= METATABLE then
    local is_constant, key = code:constant(use.b)
    if rawequal(value, self.place) and is_constant and rawequal(self.key, key) then
      return OVERWRITES, used_at
    end
    return NEITHER
  end
  if use and (use.name == "CALL" or use.name == "TAILCALL") and type(value) == "function" then
    return self:effect_of(value), used_at
  end
  return self:may_read_through(value) and READS or NEITHER
end

-- As `effect_of_load`, but a self-contained statement counts as overwriting the value at once.
function Search:effect_at(closure, code, at)
  local known, collected = #self.known, #self.statements
  local variable = self.snapshot.variables[closure][code[at].b + 1]
  local effect, overwritten_at = self:effect_of_load(code, at, variable)
  if effect == OVERWRITES then return effect, overwritten_at end
  if effect == NEITHER and not self.seeks_initializers then return effect end

  local statement = self.library:statement(closure, at)
  if effect == NEITHER and not (statement and statement:changes(self.place, self.key)) then
    return effect
  end
  if effect == READS then
    -- What was learnt on the way to that read may have assumed that there was none.
    while #self.known > known do self.effects[table.remove(self.known)] = nil end
    while #self.statements > collected do table.remove(self.statements) end
    if not statement then return READS end
  end
  table.insert(self.statements, statement)
  return OVERWRITES, at
end

function Search:follow_paths(closure)
  local code, variables = self.library:code(closure), self.snapshot.variables[closure]
  local result = OVERWRITES
  -- A path is a position, and the position at which it will overwrite the value, or 0.
  local paths, seen = { { 1, 0 } }, {}
  for _, path in ipairs(paths) do
    local at, overwritten_at = path[1], path[2]
    local instruction = code[at]
    if instruction.name == "GETUPVAL" then
      local effect, position = self:effect_at(closure, code, at)
      if effect == READS then return READS end
      if effect == OVERWRITES then overwritten_at = position end
    elseif instruction.name == "SETUPVAL" and variables[instruction.b + 1] == self.place then
      overwritten_at = at
    elseif instruction.name == "RETURN" then
      result = NEITHER
    end
    if overwritten_at ~= at then
      for _, successor in ipairs(instruction.successors) do
        local id = overwritten_at * #code + successor
        if not seen[id] then seen[id], paths[#paths + 1] = true, { successor, overwritten_at } end
      end
    end
  end
  return result
end

function Search:effect_of(closure)
  if self.effects[closure] then return self.effects[closure] end
  -- A recursive call reads nothing that this one does not.
  self.effects[closure] = NEITHER
  local effect = self:follow_paths(closure)
  self.effects[closure] = effect
  if effect ~= READS then table.insert(self.known, closure) end
  return effect
end

-- Gives the self-contained statements through which the library can read a leftover, or false if
-- it can do so in another way. `seeks_initializers` adds statements that set the value without
-- reading it, as `if not ready then ... end` does.
return function(library, place, key, seeks_initializers)
  local search = setmetatable({
    library = library,
    snapshot = library.snapshot,
    place = place,
    key = key,
    seeks_initializers = seeks_initializers,
    reaching = library.snapshot:reaching(place),
    -- The effect of each function, and in order the functions that were found not to read.
    effects = {},
    known = {},
    statements = {},
  }, Search)
  for _, callback in ipairs(library.snapshot.callbacks) do
    if search:may_read_through(callback) then return false end
  end
  local distinct, seen = {}, {}
  for _, statement in ipairs(search.statements) do
    if not seen[statement] then seen[statement], distinct[#distinct + 1] = true, statement end
  end
  return distinct
end
