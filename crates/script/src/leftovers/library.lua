-- A loaded library: undoes what each call has left in it, and judges whether that is a loss.

local Snapshot, Code, Statement, find_readers, trials = ...

local VALUE, METATABLE, ALL_KEYS = Snapshot.VALUE, Snapshot.METATABLE, Snapshot.ALL_KEYS

local Library = {}
Library.__index = Library

function Library.new(callbacks, is_builtin)
  return setmetatable({
    callbacks = callbacks,
    snapshot = Snapshot.take(callbacks, is_builtin),
    -- What has been worked out about the code, which is needed only once a call leaves something.
    codes = {},
    statements = {},
    statements_by_signature = {},
    readers = { [false] = {}, [true] = {} },
  }, Library)
end

-- The table under a key, which is made if it is missing.
local function section(cache, key)
  cache[key] = cache[key] or {}
  return cache[key]
end

function Library:code(closure)
  self.codes[closure] = self.codes[closure] or Code.of(closure)
  return self.codes[closure]
end

-- The self-contained statement around an instruction, or false. Copies of a statement are one, so
-- that a call does not pay for each function that has a copy.
function Library:statement(closure, at)
  local by_position, by_signature = section(self.statements, closure), self.statements_by_signature
  if by_position[at] ~= nil then return by_position[at] end
  local code = self:code(closure)
  local first, last = code:self_contained_statement(at)
  local signature = first and code:signature(first, last, self.snapshot.variables[closure])
  if signature and by_signature[signature] == nil then
    by_signature[signature] = Statement.new(self.snapshot, closure, first, last) or false
  end
  by_position[at] = signature and by_signature[signature] or false
  return by_position[at]
end

-- Whether every way to read a leftover goes through a statement that wipes it out. `tried` keeps
-- the outcome of each statement for the other leftovers of the call.
function Library:is_wiped(leftover, key, seeks_initializers, leftovers, tried)
  local by_key = section(self.readers[seeks_initializers], leftover.place)
  if by_key[key] == nil then
    by_key[key] = find_readers(self, leftover.place, key, seeks_initializers)
  end
  local statements = by_key[key]
  if not statements then return false end
  for _, statement in ipairs(statements) do
    if tried[statement] == nil then tried[statement] = statement:survivors(leftovers) end
    if not tried[statement] or tried[statement][leftover] then return false end
  end
  return true
end

-- The searches go from the cheapest to the most thorough. One for all keys serves a whole table.
function Library:is_harmless(leftover, leftovers, tried)
  local key = leftover.key
  local is_entry = key ~= VALUE and key ~= METATABLE
  return is_entry and self:is_wiped(leftover, ALL_KEYS, false, leftovers, tried)
    or is_entry and self:is_wiped(leftover, ALL_KEYS, true, leftovers, tried)
    or self:is_wiped(leftover, key, false, leftovers, tried)
    or self:is_wiped(leftover, key, true, leftovers, tried)
end

-- A call that ends with `buffer = {}` has changed the variable and its old table, and yet all is
-- as it was. This drops such changes from a list.
function Library:without_renewals(changes)
  local snapshot, renewed, matched = self.snapshot, {}, {}
  for _, change in ipairs(changes) do
    local old = snapshot.saved[change.place][change.key]
    local has_one_parent = type(old) == "table" and #(snapshot.parents[old] or {}) == 1
    if has_one_parent and snapshot:is_alike(snapshot.saved[old], change.value, matched) then
      renewed[change], renewed[old] = true, true
    end
  end
  local rest = {}
  for _, change in ipairs(changes) do
    if not (renewed[change] or renewed[change.place]) then rest[#rest + 1] = change end
  end
  return rest
end

function Library:find_harmful(changes)
  local leftovers, tried = self:without_renewals(changes), {}
  for _, leftover in ipairs(leftovers) do
    if not self:is_harmless(leftover, leftovers, tried) then return leftover end
  end
end

-- Undoes what a call of `callback` has changed. With `judges`, gives the name of a variable whose
-- change a later call could have noticed, if there is one.
function Library:settle(callback, judges)
  local changes = self.snapshot:rewind(self.snapshot:watched_for(callback))
  if not (changes and judges) then return nil end
  local succeeded, harmful = pcall(self.find_harmful, self, changes)
  if not succeeded then
    -- This passes a halt on. Otherwise the leftovers nest too deeply to be compared.
    trials.finish()
    self:recover()
    harmful = changes[1]
  end
  return harmful and self.snapshot.names[harmful.place]
end

-- Undoes all changes, after a call or its settling was cut short.
function Library:recover() self.snapshot:rewind(self.snapshot.watched) end

return Library
