-- Removes every library function that can access the host or run past the timeout.
local kube, find = ...
local G, error, pairs, pcall, select, unpack = _G, error, pairs, pcall, select, unpack
local insert, sort = table.insert, table.sort

local function retain_only(library, names)
  local allowed = {}
  for _, name in pairs(names) do allowed[name] = true end
  for name in pairs(library) do
    if not allowed[name] then library[name] = nil end
  end
end

retain_only(os, { "date", "time" })
retain_only(string, { "byte", "char", "format", "len", "lower", "reverse", "sub", "upper" })
retain_only(table, { "concat", "getn", "maxn", "remove" })
math.random, math.randomseed = nil, nil
retain_only(G, {
  "_G", "_VERSION", "assert", "error", "ipairs", "next", "pairs", "pcall", "select", "tonumber", "tostring", "type",
  "unpack", "math", "os", "string", "table",
})

function print() end

function require(name)
  if name ~= "kube" then error("only the kube module is available", 2) end
  return kube
end

-- The native xpcall runs its handler where the timeout cannot interrupt it.
function xpcall(body, handler)
  local function handle_result(ok, ...)
    if ok then return true, ... end
    return false, (select(2, pcall(handler, (...))))
  end
  return handle_result(pcall(body))
end

-- The native functions can run for minutes in C, where the timeout cannot interrupt them.
function table.sort(list, comparator)
  return sort(list, comparator or function(a, b) return a < b end)
end

function table.insert(list, ...)
  if select("#", ...) == 2 and ... < 1 then error("position out of bounds", 2) end
  return insert(list, ...)
end

local sub = string.sub

local function get_captures(text, first, last, ...)
  if not first then return nil end
  if ... == nil then return sub(text, first, last) end
  return ...
end

string.find = find

function string.match(text, pattern, from)
  return get_captures(text, find(text, pattern, from))
end

function string.gmatch(text, pattern)
  local from = 1
  return function()
    if from > #text + 1 then return nil end
    local result = { find(text, pattern, from) }
    if not result[1] then return nil end
    from = result[2] >= result[1] and result[2] + 1 or result[1] + 1
    return get_captures(text, unpack(result))
  end
end
