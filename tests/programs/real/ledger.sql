-- Fills a database file with @size payments, and indexes, changes and queries them.
CREATE TABLE payments(id INTEGER PRIMARY KEY, account TEXT, amount REAL);
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < @size)
INSERT INTO payments SELECT n, printf('account-%03d', n * 7919 % 211), n * 31 % 1000 / 8.0 FROM numbers;
CREATE INDEX by_account ON payments(account, amount);
UPDATE payments SET amount = round(amount * 1.05, 2) WHERE account LIKE '%7';
DELETE FROM payments WHERE id % 11 = 0;
SELECT account, count(*), avg(amount), rank() OVER (ORDER BY sum(amount)) FROM payments GROUP BY account;
PRAGMA integrity_check;
