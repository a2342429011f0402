-- Remembers a library's variables and tables as they were after loading, and puts them back.
--
-- A *place* holds values under keys. It is a table, or a variable that functions have captured. A
-- *change* is a place, a key, and the value that a call has left there.

local helpers = ...

local next, rawequal, rawget, rawset, type = next, rawequal, rawget, rawset, type
local code_id, image, next_touched = helpers.code_id, helpers.image, helpers.next_touched

-- The only key of a variable, and the key that stands for a table's metatable.
local VALUE, METATABLE = {}, {}
-- In a search, this stands for any key of a table.
local ALL_KEYS = {}
-- A function that reaches more objects than this is checked against the whole library, so that
-- functions which share a large table do not each keep a long list.
local MAX_OWN_OBJECTS = 64

local Snapshot = { VALUE = VALUE, METATABLE = METATABLE, ALL_KEYS = ALL_KEYS }
Snapshot.__index = Snapshot

-- Equality as a script could observe it: NaN is NaN, and -0 is not 0.
local function is_same(a, b)
  if rawequal(a, b) then return a ~= 0 or 1 / a == 1 / b end
  return a ~= a and b ~= b
end
Snapshot.is_same = is_same

-- Records everything that the callbacks can reach, but for the sandbox's own objects.
function Snapshot.take(callbacks, is_builtin)
  local self = setmetatable({
    callbacks = callbacks,
    -- For each place: its contents, and the name of the variable that it is or belongs to.
    saved = {},
    names = {},
    -- For each function, its variables in order. For each variable, a function and an index in it.
    variables = {},
    owners = {},
    -- For each table, function and variable, those that it refers to, and those that refer to it.
    children = {},
    parents = {},
    -- The tables and functions through which a change can be made, and copies of their memory.
    watched = {},
    images = {},
    -- For each callback, the part of `watched` that it can reach.
    watched_by = {},
  }, Snapshot)
  local queue = {}

  local function link(parent, child, name)
    local is_object = type(child) == "table" or type(child) == "userdata" or code_id(child)
    if not is_object or is_builtin[child] then return end
    if not self.parents[child] then
      self.parents[child], self.children[child], self.names[child] = {}, {}, name
      queue[#queue + 1] = child
    end
    if parent then
      table.insert(self.children[parent], child)
      table.insert(self.parents[child], parent)
    end
  end

  local function watch(object)
    table.insert(self.watched, object)
    self.images[object] = image(object)
  end

  for _, callback in ipairs(callbacks) do link(nil, callback) end
  -- The queue grows during the loop. While it loads, a library cannot set a metatable, and cannot
  -- get hold of a userdata, so each userdata here stands for a variable.
  for _, object in ipairs(queue) do
    local name = self.names[object]
    if type(object) == "table" then
      local contents = {}
      for key, value in next, object do
        contents[key] = value
        link(object, key, name)
        link(object, value, name)
      end
      self.saved[object] = contents
      watch(object)
    elseif type(object) == "userdata" then
      link(object, self.saved[object][VALUE], name)
    else
      local _, count = code_id(object)
      local variables = {}
      for index = 1, count do
        local variable = helpers.upvalue_id(object, index)
        local variable_name, value = helpers.getupvalue(object, index)
        variables[index] = variable
        self.saved[variable] = { [VALUE] = value }
        self.owners[variable] = { closure = object, index = index }
        link(object, variable, variable_name)
      end
      self.variables[object] = variables
      if helpers.assigns_upvalues(object) then watch(object) end
    end
  end
  return self
end

-- The objects through which a call of `callback` can change something.
function Snapshot:watched_for(callback)
  local watched = self.watched_by[callback]
  if watched then return watched end
  watched = {}
  local queue, seen = { callback }, { [callback] = true }
  for _, object in ipairs(queue) do
    if self.images[object] then table.insert(watched, object) end
    for _, child in ipairs(self.children[object] or {}) do
      if #queue > MAX_OWN_OBJECTS then
        self.watched_by[callback] = self.watched
        return self.watched
      end
      if not seen[child] then seen[child], queue[#queue + 1] = true, child end
    end
  end
  self.watched_by[callback] = watched
  return watched
end

-- The set of all tables, functions and variables from which a place can be reached, and the place.
function Snapshot:reaching(place)
  local queue, seen = { place }, { [place] = true }
  for _, object in ipairs(queue) do
    for _, parent in ipairs(self.parents[object]) do
      if not seen[parent] then seen[parent], queue[#queue + 1] = true, parent end
    end
  end
  return seen
end

function Snapshot:set(place, key, value)
  if key == VALUE then
    local owner = self.owners[place]
    helpers.setupvalue(owner.closure, owner.index, value)
  elseif key == METATABLE then
    helpers.setmetatable(place, value)
  else
    rawset(place, key, value)
  end
end

-- Adds the changes in a table, or in the variables of a function, to a list.
function Snapshot:find_changes(object, changes)
  local function compare(place, key, value)
    if not is_same(self.saved[place][key], value) then
      changes[#changes + 1] = { place = place, key = key, value = value }
    end
  end
  if type(object) == "function" then
    for index, variable in ipairs(self.variables[object]) do
      compare(variable, VALUE, (select(2, helpers.getupvalue(object, index))))
    end
    return
  end
  compare(object, METATABLE, helpers.getmetatable(object))
  for key, value in next, object do compare(object, key, value) end
  for key in next, self.saved[object] do
    if rawget(object, key) == nil then compare(object, key, nil) end
  end
end

-- Undoes the changes in a list of watched objects, and returns them, or nil if there were none.
-- If a halt interrupts this, calling it again finishes the job.
function Snapshot:rewind(watched)
  local position = next_touched(watched, self.images, 0)
  if not position then return nil end
  local changes = {}
  while position do
    local object, undone = watched[position], #changes
    self:find_changes(object, changes)
    for index = undone + 1, #changes do
      local place, key = changes[index].place, changes[index].key
      self:set(place, key, self.saved[place][key])
    end
    self.images[object] = image(object)
    position = next_touched(watched, self.images, position)
  end
  return changes[1] and changes
end

-- Whether a script could not tell two values apart, though they may have been made by different
-- runs. `matched` pairs the new objects that have been compared so far.
function Snapshot:is_alike(a, b, matched)
  if is_same(a, b) then return true end
  if type(a) ~= type(b) or self.parents[a] or self.parents[b] then return false end
  if matched[a] ~= nil or matched[b] ~= nil then return rawequal(matched[a], b) end
  if type(a) == "table" then
    matched[a], matched[b] = b, a
    for key, value in next, a do
      if not self:is_alike(value, rawget(b, key), matched) then return false end
    end
    for key in next, b do
      if rawget(a, key) == nil then return false end
    end
    return self:is_alike(helpers.getmetatable(a), helpers.getmetatable(b), matched)
  end
  local id, count = code_id(a)
  if not id or id ~= code_id(b) then return false end
  matched[a], matched[b] = b, a
  for index = 1, count do
    local _, in_a = helpers.getupvalue(a, index)
    local _, in_b = helpers.getupvalue(b, index)
    if not self:is_alike(in_a, in_b, matched) then return false end
  end
  return true
end

return Snapshot
