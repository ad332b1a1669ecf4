-- Fills a table in memory, indexes it, groups it and rewrites part of it.
CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, cents INTEGER, note TEXT);
WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 100000)
INSERT INTO orders SELECT id, 'customer ' || (id * 7919 % 20011), id * 31 % 9973, printf('%.*c', id % 200, 'x') FROM ids;
CREATE INDEX by_customer ON orders (customer, cents);
SELECT count(*), sum(length(notes)) FROM (SELECT group_concat(upper(note)) AS notes FROM orders GROUP BY customer);
UPDATE orders SET note = note || customer WHERE cents % 3 = 0;
SELECT sum(length(note)) FROM (SELECT DISTINCT note FROM orders);
