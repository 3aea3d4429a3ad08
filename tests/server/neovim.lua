-- Runs after the manual's set-up: types a leak, reads its diagnostic and hover, and takes the first quick fix.
local function wait_for(count)
  assert(vim.wait(120000, function() return #vim.diagnostic.get(0) == count end), "diagnostics: not " .. count)
end

vim.cmd.edit("train.py")
assert(vim.wait(120000, function() return #vim.lsp.get_clients({ bufnr = 0 }) == 1 end), "the server did not start")
vim.api.nvim_buf_set_lines(0, -1, -1, true, { "    'é😀'; history.append(loss)" })
wait_for(1)
local found = vim.diagnostic.get(0)[1]
vim.api.nvim_win_set_cursor(0, { found.lnum + 1, found.col })
local client = vim.lsp.get_clients()[1]
local hover = client:request_sync("textDocument/hover", vim.lsp.util.make_position_params(0, client.offset_encoding), 120000)
vim.ui.select = function(actions, _, choose) choose(actions[1]) end
vim.lsp.buf.code_action()
wait_for(0)
io.write(vim.json.encode({
  code = found.code,
  marked = vim.api.nvim_get_current_line():sub(found.col + 1),
  hover = hover.result.contents.value,
}))
