-- Reads the compiled code of a function: what each instruction touches, where it can go next, and
-- where statements start and end.
--
-- Lua 5.1 keeps a function's local variables in its lowest registers, and the temporary values of
-- a statement above them. Instructions are counted from 1 here, and registers from 0.

local helpers = ...

local floor, max, min = math.floor, math.max, math.min

-- An operand from this number on names a constant, and not a register.
local FIRST_CONSTANT = 256
local JUMP_BIAS = 131071
-- `...` counts as a register below all local variables, since it too comes from the caller.
local VARARGS = -1

-- The operations in the order of their codes. After each name: `w` if it writes register A; `a`,
-- `b` or `c` for each operand that it reads; `j` if it may jump; `s` if it may skip an instruction.
local OPERATIONS = {}
for name, traits in string.gmatch([[
  MOVE:wb LOADK:w LOADBOOL:w LOADNIL:w GETUPVAL:w GETGLOBAL:w GETTABLE:wbc SETGLOBAL:a SETUPVAL:a
  SETTABLE:abc NEWTABLE:w SELF:wbc ADD:wbc SUB:wbc MUL:wbc DIV:wbc MOD:wbc POW:wbc UNM:wb NOT:wb
  LEN:wb CONCAT:wbc JMP:j EQ:bcs LT:bcs LE:bcs TEST:as TESTSET:wbs CALL:wa TAILCALL:a RETURN:a
  FORLOOP:aj FORPREP:aj TFORLOOP:as SETLIST:a CLOSE: CLOSURE:w VARARG:w
]], "(%u+):(%l*)") do
  local operation = { name = name }
  for trait in string.gmatch(traits, ".") do operation[trait] = true end
  table.insert(OPERATIONS, operation)
end

-- A word that the instruction before it uses as a number.
local DATA = { name = "DATA" }

local function successors(instruction, at)
  local name, operation = instruction.name, instruction.operation
  local distance = instruction.wide - JUMP_BIAS
  if name == "RETURN" then return {} end
  if name == "JMP" or name == "FORPREP" then return { at + 1 + distance } end
  if name == "LOADBOOL" and instruction.c ~= 0 then return { at + 2 } end
  if operation.j then return { at + 1, at + 1 + distance } end
  if operation.s then return { at + 1, at + 2 } end
  return { at + 1 }
end

local function decode(word, at, operation, is_capture)
  local instruction = {
    name = operation.name,
    operation = operation,
    a = floor(word / 2 ^ 6) % 2 ^ 8,
    b = floor(word / 2 ^ 23),
    c = floor(word / 2 ^ 14) % 2 ^ 9,
    -- Some operations take B and C together, as one number.
    wide = floor(word / 2 ^ 14),
    -- After CLOSURE, a MOVE or GETUPVAL only names a variable for the new function to capture.
    is_capture = is_capture,
    -- The set of registers that it names, the lowest of them, and the highest that it reads.
    registers = {},
    lowest = operation.name == "VARARG" and VARARGS or math.huge,
    highest_read = -1,
  }
  local function touch(register)
    instruction.registers[register] = true
    instruction.lowest = min(instruction.lowest, register)
  end
  local returns_nothing = operation.name == "RETURN" and instruction.b == 1
  for _, operand in ipairs({ "a", "b", "c" }) do
    local register = instruction[operand]
    if operation[operand] and register < FIRST_CONSTANT and not returns_nothing then
      touch(register)
      instruction.highest_read = max(instruction.highest_read, register)
    end
  end
  if operation.w and not is_capture then
    touch(instruction.a)
    instruction.written = instruction.a
  end
  instruction.successors = successors(instruction, at)
  return instruction
end

local Code = {}
Code.__index = Code

-- Gives the list of a function's instructions. Each has in `locals` the number of local variables
-- in scope.
function Code.of(closure)
  local words, constants, scopes, captures = helpers.bytecode(closure)
  local self = setmetatable({ constants = constants }, Code)
  local entering = {}
  for index = 1, #scopes, 2 do
    local first, after = scopes[index], scopes[index + 1] + 1
    entering[first] = (entering[first] or 0) + 1
    entering[after] = (entering[after] or 0) - 1
  end
  local locals, captures_left, is_data = 0, 0, false
  for at, word in ipairs(words) do
    local operation = is_data and DATA or OPERATIONS[word % 2 ^ 6 + 1]
    local instruction = decode(word, at, operation, captures_left > 0)
    locals = locals + (entering[at] or 0)
    instruction.locals = locals
    self[at] = instruction
    is_data = instruction.name == "SETLIST" and instruction.c == 0
    captures_left = captures_left - 1
    if instruction.name == "CLOSURE" then captures_left = captures[instruction.wide + 1] end
  end
  return self
end

-- Whether an operand names a constant, and then its value.
function Code:constant(operand)
  return operand >= FIRST_CONSTANT, self.constants[operand - FIRST_CONSTANT + 1]
end

-- The position of the instruction that first names the temporary value made at `at`, if any does.
function Code:consumer(at)
  local register = self[at].a
  for later = at + 1, #self do
    if self[later].registers[register] then
      return register >= self[later].locals and later or nil
    end
  end
end

-- Whether no register from `base` on holds anything that the code from `at` on needs.
function Code:is_boundary(at, base)
  if self[at].locals > base or self[at].is_capture then return false end
  for later = at, #self do
    local instruction = self[later]
    if instruction.locals < base then return true end
    if instruction.highest_read >= base then return false end
    if (instruction.written or -1) >= base then return instruction.written == base end
  end
  return true
end

-- The last instruction of the statement that starts at `first` and contains `at`. One that may
-- return extends to the end of the function. There is none if it jumps back before its start.
function Code:statement_end(first, at, base)
  local furthest = at + 1
  for last = first, #self - 1 do
    if self[last].name == "RETURN" then furthest = #self end
    for _, successor in ipairs(self[last].successors) do
      if successor < first then return nil end
      furthest = max(furthest, successor)
    end
    if furthest <= last + 1 and (last + 1 == #self or self:is_boundary(last + 1, base)) then
      return last
    end
  end
end

-- The first and last instruction of the statement around `at`, if it is *self-contained*: it names
-- no argument, and no local variable from outside. Such a statement can be run by itself.
function Code:self_contained_statement(at)
  local base, first = self[at].locals, at
  while first > 1 and not self:is_boundary(first, base) do first = first - 1 end
  if self[first].locals ~= base then return nil end
  local last = self:statement_end(first, at, base)
  if not last then return nil end
  local queue, seen = { first }, { [first] = true }
  for _, position in ipairs(queue) do
    if self[position].lowest < base then return nil end
    for _, successor in ipairs(self[position].successors) do
      if successor <= last and not seen[successor] then
        seen[successor], queue[#queue + 1] = true, successor
      end
    end
  end
  return first, last
end

-- A text that is the same for two self-contained statements only if they do the same, as copies
-- in different functions do. `variables` are the function's upvalues.
function Code:signature(first, last, variables)
  local base, words = self[first].locals, {}
  local function constant(index)
    local value = self.constants[index + 1]
    if type(value) == "number" then return string.format("=%.17g", value) end
    return type(value) == "string" and string.format("%q", value) or tostring(value)
  end
  local function operand(number, is_register)
    if not is_register then return number end
    return number < FIRST_CONSTANT and number - base or constant(number - FIRST_CONSTANT)
  end
  for at = first, last do
    local instruction = self[at]
    local name, operation = instruction.name, instruction.operation
    local a = operand(instruction.a, operation.a or operation.w or name == "CLOSE")
    local b = operand(instruction.b, operation.b or name == "LOADNIL")
    local c = operand(instruction.c, operation.c)
    if name == "LOADK" or name == "GETGLOBAL" or name == "SETGLOBAL" then
      b, c = constant(instruction.wide), 0
    elseif name == "GETUPVAL" or name == "SETUPVAL" then
      b = tostring(variables[instruction.b + 1])
    elseif name == "CLOSURE" or name == "DATA" then
      -- These are never taken for a copy.
      b = tostring(instruction)
    end
    words[#words + 1] = table.concat({ name, a, b, c }, " ")
  end
  return table.concat(words, "\n")
end

return Code
