#include <lauxlib.h>
#include <lualib.h>

#include "finish.h"

int main(void) {
    lua_State *lua = luaL_newstate();
    luaL_requiref(lua, "_G", luaopen_base, 1);
    luaL_requiref(lua, "table", luaopen_table, 1);
    luaL_dostring(lua, "local t = {} for i = 1, 12 do t[i] = 'n' .. (i * 7 % 12) / 4 end table.sort(t) "
                       "return pcall(error, t) or #table.concat(t)");
    finish(lua_tointeger(lua, -1) == 54);
}
