-- Tries out a self-contained statement of a library, to see whether leftovers matter to it.
--
-- It runs once on the library as it was loaded, as it does in Rutile, and once on the library with
-- the leftovers, as it would in Redis. If both runs end alike, it has wiped out the difference.

local helpers, trials = ...

-- Changes by place and key.
local function index(changes)
  local places = {}
  for _, change in ipairs(changes) do
    places[change.place] = places[change.place] or {}
    places[change.place][change.key] = change
  end
  return places
end

local function find(places, change)
  return places[change.place] and places[change.place][change.key]
end

local Statement = {}
Statement.__index = Statement

-- Runs it after making some changes. Gives its results and all changes that are there afterwards,
-- or nil if it fails, runs for long, or uses a command, the clock or a random number.
function Statement:run(leftovers)
  local snapshot = self.snapshot
  for _, change in ipairs(leftovers) do snapshot:set(change.place, change.key, change.value) end
  trials.start()
  local results = { helpers.run_part(self.closure, self.first, self.last) }
  local is_repeatable = trials.finish()
  local changes = snapshot:rewind(snapshot.watched) or {}
  if not (results[1] and is_repeatable) then return nil end
  return { results = results, changes = changes, places = index(changes) }
end

-- Gives nil if the statement cannot run by itself.
function Statement.new(snapshot, closure, first, last)
  local self = { snapshot = snapshot, closure = closure, first = first, last = last }
  self.as_loaded = setmetatable(self, Statement):run({})
  return self.as_loaded and self
end

-- Whether it changes a key of the library as it was loaded.
function Statement:changes(place, key)
  local keys = self.as_loaded.places[place]
  return keys ~= nil and (key == self.snapshot.ALL_KEYS or keys[key] ~= nil)
end

-- Gives the set of those leftovers that the statement leaves as they are. It gives false if they
-- make a difference to anything else.
function Statement:survivors(leftovers)
  local snapshot, expected, found = self.snapshot, self.as_loaded, self:run(leftovers)
  local matched = {}
  if not found then return false end
  if not snapshot:is_alike(expected.results, found.results, matched) then return false end
  for _, change in ipairs(expected.changes) do
    local other = find(found.places, change)
    if not (other and snapshot:is_alike(change.value, other.value, matched)) then return false end
  end
  local survivors = {}
  if #found.changes == #expected.changes then return survivors end
  local before = index(leftovers)
  for _, change in ipairs(found.changes) do
    if not find(expected.places, change) then
      local leftover = find(before, change)
      if not (leftover and snapshot.is_same(leftover.value, change.value)) then return false end
      survivors[leftover] = true
    end
  end
  return survivors
end

return Statement
