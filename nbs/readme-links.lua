-- README.md stands a folder above the notebook that it is made from.
function Link(link)
  if quarto.doc.is_format("gfm") and link.target:match("%.ipynb") then
    link.target = "nbs/" .. link.target
    return link
  end
end

-- A README cannot play sound.
function Div(div)
  if quarto.doc.is_format("gfm") and div.classes:includes("listen") then
    return {}
  end
end
