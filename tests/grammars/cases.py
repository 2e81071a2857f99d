"""For each shipped grammar, texts that it accepts and texts that it rejects."""

C_PROGRAM = """\
#include <stdio.h>
#define LIMIT 10

struct node {
    int value;  // the payload
    struct node *next;
};

static unsigned long fib(int n) {
    return n < 2 ? n : fib(n-1) + fib(n-2);
}

int main(int argc, char **argv) {
    /* doubles and integers */
    double sizes[LIMIT + 1] = {1.5, 2e3};
    for (int i = 0; i < LIMIT; i++) {
        if (!argv[i] || *argv[i] == '\\0')
            continue;
        else
            sizes[i] += (double)sizeof(struct node);
    }
    switch (argc) {
    case 1:
        printf("%lu\\n", fib(0x1F));
        break;
    default:
        do { argc--; } while (argc > 0);
    }
    return 0;
}
"""

PYTHON_PROGRAM = '''\
import os.path as p
from . import other


@dataclass(frozen=True)
class Stock(Base):
    """Counts things.

    Says "how many".
    """

    counts: dict[str, int] = {}

    async def total(self, scale=1, *names, strict: bool = False, **rest) -> int:
        # A comment.
        for index, (name, count) in enumerate(self.counts.items()):
            if name not in names and count > 0:
                print(f"{name!r}: {count * scale:>5} {rest['unit']}")
            elif strict:
                raise ValueError(name) from None
        try:
            with open(p.join(*names)) as file:
                return sum(len(line[1:-1]) for line in file if line)  # no ends
        except (OSError, ValueError) as error:
            return await fallback(
                lambda x: x**2,
                default=(1,),
            )
'''

SQL_QUERY = """\
WITH recent AS (SELECT * FROM orders WHERE placed >= '2024-01-01')
SELECT c.name, COUNT(DISTINCT o.id) AS order_count,
  CASE WHEN SUM(o.price*o.amount) > 100 THEN 'it''s big' ELSE NULL END AS size,
  RANK() OVER (PARTITION BY c.city ORDER BY c.age DESC) AS "the rank"
FROM Customers c
LEFT JOIN recent AS o ON o.customer_id = c.id
WHERE c.age BETWEEN 18 AND 65
  AND c.city NOT IN ('Oslo', 'Köln')
GROUP BY c.name
HAVING COUNT(*) > 1
ORDER BY order_count DESC
LIMIT 10 OFFSET 5;"""

CASES = {
    "arithmetic": (
        ["1", "-3.5 * (x + 2) ^ 2", "2^-1", "a%b = c / 0", "1 - -1"],
        ["", "1 +", "(1", "01", "1.", "2x", "--1", "1 = 2 = 3", "1  + 2", "1\n", "1" * 21],
    ),
    "c": (
        [C_PROGRAM, "int x;", "void f(void);", "enum color { RED, GREEN = 2 };", "int integer, doubled;"],
        [
            *("", "int x", "int while;", "int x = 08;", "int x = a--b;", "int x = a/*p;", "size_t n;"),
            *("void f() { else; }", "void f() { if (x) int y; }", 'char *s = "a\nb";', "int x;\n\n\n\n"),
        ],
    ),
    "chess": (
        [
            *("1. e4", "1. e4 e5 2. Nf3 Nc6 3. Bb5 a6\n4. O-O O-O-O 1/2-1/2", "1. f3 e5 2. g4 Qh4# 0-1"),
            *("1. exd8=Q+ bxa1=N 2. R1a3 Qh4xe1", "1. d4 *"),
        ],
        ["", "e4", "2. e4", "1. e9", "1. e8", "1. e1=Q", "1. e4 e8=Q", "1. axc3", "1. e8=K", "1. e4  e5"],
    ),
    "csv": (
        ["a", "name,age\nZoë,7\n", 'a,b\r\n"x, ""y""\nz",\r\n', ",\n,", "a b, c", ",".join("a" * 20)],
        ["", "a,b\nc", "a\nb,c", "a,b\n\nc,d", 'a"b', '"a', '"a"b', "a\r", "a   b", '"\n\n\n"', "," * 20],
    ),
    "japanese": (
        [
            "こんにちは。",
            "今日は、東京で「ラーメン」を３杯食べた！\n\n　本当？",
            "「はい。そうです」",
            "𠮷野さんは2.5倍。",
        ],
        [
            "",
            "こんにちは",
            "Hello。",
            "。",
            "「はい。",
            "あ、、い。",
            "あ い。",
            "ｱ。",
            "あ。\n\n\nい。",
            "안녕。",
        ],
    ),
    "json": (
        [
            *(
                "null",
                "-0.5e+10",
                '"é\\n\\u00e9\\ud83d\\ude00"',
                "{}",
                "[ ]",
                '{"a":[1,{"b": true}], "": ""}',
            ),
            '{\n    "a": [\n\t\t1,\n\t\t2\n    ]\n}',
        ],
        [
            *("", "01", "1.", "NaN", "[1,]", "{a: 1}", "'a'", '"\n"', '"\\x41"', '"\\ud83d"', " 1", "1\n"),
            *("[  1]", "[\n\n1]", "[\n" + " " * 33 + "1]", "1" * 21),
        ],
    ),
    "json-array": (
        ["[]", '[1, "two", [null], {"a": false}]', "[\n  1\n]"],
        ["", "{}", "1", "[1", "[] ", "[][]"],
    ),
    "list": (
        ["- one", "- crème brûlée\n- 寿司, too\n", "1. first\n2. second\n10. tenth"],
        ["", "- ", "one", "- a\n\n- b", "- a\n2. b", "2. b", "-  a", "- a ", "- a\u2028b", "- a\n  - b"],
    ),
    "python": (
        [PYTHON_PROGRAM, "x = 1\n", "iffy, _ = not_ = None, b'\\x00'\n", "while True:\n    pass\n"],
        [
            *("", "x = 1", "class = 1\n", "1 = x\n", "f() = 1\n", "x = 01\n", "f(a=1, 2)\n", "x = (*a)\n"),
            *("def f(a=1, b):\n    pass\n", "if x:\npass\n", "if x:\n    a\n  b\n", "else:\n    pass\n"),
            *("try:\n    pass\n", "if x:\n    # only a comment\n", "x = 'a\nb'\n", "x\n\n\n\n"),
        ],
    ),
    "sql-select": (
        [
            SQL_QUERY,
            "SELECT 1",
            "SELECT t.* FROM t UNION ALL SELECT -a FROM (SELECT a FROM u) WHERE a IS NULL",
        ],
        [
            *("", "SELECT", "SELECT a, FROM t", "SELECT * FROM order", "SELECT * FROM t WHERE", "SELECT 'a"),
            *("DROP TABLE t", "SELECT 1; DROP TABLE t", "SELECT a--1", "SELECT  1", "SELECT\n\n1"),
        ],
    ),
}
