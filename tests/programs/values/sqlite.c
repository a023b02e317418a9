#include <sqlite3.h>
#include <stdlib.h>

#include "finish.h"

static int add(void *total, int count, char **values, char **names) {
    *(long *)total += atol(values[0]);
    return 0;
}

int main(void) {
    sqlite3 *database;
    long total = 0;
    sqlite3_open(":memory:", &database);
    sqlite3_exec(database,
                 "create table t(name, n); insert into t values ('b', 20), ('a', 1), ('c', 300);"
                 "select n from t where name < 'c' order by name",
                 add, &total, NULL);
    finish(total == 21);
}
