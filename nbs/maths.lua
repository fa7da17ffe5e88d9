-- Browsers put no space between a function's name and a bare argument, so "log d" would read as "logd".
function Math(math)
  for _, name in ipairs({"log", "ln", "sin", "cos", "tan"}) do
    math.text = math.text:gsub("(%w)%s*(\\" .. name .. "%f[%A])", "%1\\,%2")
    math.text = math.text:gsub("(\\" .. name .. ")%f[%A]%s*([%w\\])", "%1\\,%2")
  end
  return math
end
