-- README.md stands a folder above the notebook that it is made from.
function Link(link)
  if quarto.doc.is_format("gfm") and link.target:match("%.ipynb") then
    link.target = "nbs/" .. link.target
    return link
  end
end
