"""The grader's verdicts. Each line holds a reference, and then answers to it."""

# ruff: noqa: E501

import itertools
import json
import re

import pytest

from arl_envs.math.grader import Grader
from tests.support.cases import DATA, needs_data

pytestmark = pytest.mark.heavy

RIGHT = r"""
\frac{1}{2} | 0.5 | .5 | 0.50 | 1/2 | \dfrac12 | \frac{2}{4} | 2^{-1} | ½ | ０．５ | 50\% | x=\frac12 | \frac24=0.5 | $0.5$ | 5e-1 | 1:2
1234 | 1,234 | 1{,}234 | 1,\!234 | 1\,234 | 1 234 | 1234.0 | 1.234E+03 | 1.234\times10^3 | +1234 | １２３４ | \$1,234 | 1234. | \textbf{1234}
1,234.5 | 1234.5 | \frac{2469}{2} | 1234\frac12 | 1234 1/2
1e-05 | 0.00001 | 10^{-5} | 10⁻⁵ | \frac{1}{100,000}
070 | 70 | 70\text{ apples} | 70 apples | \text{70} | 70^\circ
\frac13 | 0.3333333333333333 | 0.333333 | 0.\overline{3} | \frac13\approx0.33
0.3 | 0.30000000000000004
5000000 | 5\text{ million} | 5 million | 5\times10^6 | 5,000,000
5\text{ cm} | 5 | 5 cm | 5cm | 5\,\mathrm{cm} | 5\text{ centimeters} | \text{5 cm} | 5.0\ \text{cm}
12\text{ m}^2 | 12 | 12 \text{ square meters} | 12 m^2 | 12 m² | 12\text{ m^2}
60\text{ miles per hour} | 60 mph | 60\text{ mi/h}
\$15,\!000 | 15000 | 15,000\text{ dollars} | \$15000.00
30^\circ | 30 | 30° | 30^{\circ} | 30\text{ degrees}
30\% | 30 | 30% | 0.3 | 30\text{ percent}
52_8 | 52_{8} | 52₈ | 52_{\text{eight}} | 52\text{ base }8
x=5 | 5 | x = 5.0 | 5=x | x=2+3=5
-3 | −3 | - 3 | -\frac{6}{2} | y=-3
2\sqrt{3} | \sqrt{12} | 2\sqrt3 | 2*sqrt(3) | 2√3 | 3.4641016151377544 | \frac{6}{\sqrt3}
\frac{\pi}{2} | \pi/2 | pi/2 | \frac12\pi | 0.5\pi | π/2
\frac{2\pi}{3} | 2\frac{\pi}{3} | 2*pi/3
6 | 2(3) | (2)(3) | 3! | \binom{4}{2} | \log_2 64 | \log_{2}(64) | \{6\}
6-5i | -5i+6 | 6 - 5*I
x^2+2x+1 | (x+1)^2 | x**2 + 2*x + 1 | f(x)=(x+1)(x+1)
y=2x+3 | 2x+3 | 2x-y+3=0 | y-3=2x
5x-7y+4=0 | 7y=5x+4
1,-2 | -2, 1 | \{1,-2\} | x=1\text{ or }x=-2 | 1 \text{ and } -2 | [-2, 1]
1\pm\sqrt{19} | 1-\sqrt{19}, 1+\sqrt{19} | x=1 ± \sqrt{19}
(3,\frac{\pi}{2}) | \left( 3, \frac\pi2 \right) | (r,\theta)=(3,\pi/2)
(4,112) | (4, 112) | x=4, y=112 | y=112, x=4
x=1, y=2 | y=2, x=1 | (1,2) | (x,y)=(1,2)
(3,4] | 3<x\le4 | 4\geq x>3 | x\in(3,4]
(-\infty,2)\cup(3,\infty) | x<2\text{ or }x>3 | (3,+\infty)\cup(-\infty,2)
\begin{pmatrix}1/2\\-3\end{pmatrix} | \begin{bmatrix} 0.5 \\ -3 \end{bmatrix} | (0.5,-3)
\text{(C)} | C | (C) | \textbf{(C)}
\text{east} | east | \text{East} | \mathrm{east}
4:30\text{ p.m.} | 4:30 PM | 4:30
\frac{1}{52!} | \frac{1}{52\cdot51!}
5 | 5\text{ paths} | 5\text{th} | |AB|=5 | \overline{AB}=5 | f(-1)=5 | f^{-1}(2)=5 | a_{n+1}=5 | S_{\triangle ABC}=5
1,2 | x\in\{1,2\}
(3,1) | r=3, h=1
ba | ab
\sin 20^\circ | \sin(20^\circ)
\begin{pmatrix}1&2\\3&4\end{pmatrix} | \left(\begin{array}{cc}1&2\\3&4\end{array}\right)
"""
WRONG = r"""
5 | 6 | -5 | 5.01 | 5.0000001 | 2=5 | 2+2=5 | x=2=5 | 2x=5 | x+1=5 | 5\% | 5\text{ million} | 5 thousand | 5x | 5k | 5\text{k} | 5i | 5_8 | 5! | 5\pi
5 | 5,6 | 5\text{ or }6 | 5\text{ or more} | \text{not }5 | 5\text{ squared} | 5\text{ tenths} | x>5 | x\neq5 | \pm5 | 2 3 | 2(3) | \pi=5 | 5=6
52_8 | 52_9 | 52_{10} | 52 | 42 | 53_8
52 | 52_8 | 52_{16} | 52₈
5\text{ cm} | 5\text{ m} | 5 km | 5 m | 5\text{ cm}^2 | 5\text{ square centimeters} | 5\text{ kg} | 5^\circ
\$5 | 5\text{ cents} | €5
30^\circ | 30\text{ radians} | 30\%
0.5 | 0.5\% | 50
50\% | 0.5\% | 5000
5\text{ million} | 5 | 5\text{ billion}
x=5 | y=5 | 2x=10 | x=6 | x=5=6
2x+1 | 2y+1 | 2X+1 | 2x | 2x+1=0
y=2x+3 | x=2y+3 | z=2x+3 | y=2x | 0=0 | y=y
R^2 | r^2
a_1 | a_2 | a
\frac13 | 0.33 | 0.333334 | \frac13=0.33
1000001 | 1000000.0 | 1e6
123456.8 | 123456.7 | 123456.75
\frac{1}{3^{50}} | \frac{1}{3^{49}} | 0
1.6\times10^{-19} | 9.1\times10^{-31} | 1.6\times10^{-18} | 0
10^{30}+\sqrt2 | 10^{30}+\sqrt3 | 10^{30}
\frac{21}{2} | 2 1/2 | 2\frac12
(1,2) | (2,1) | [1,2] | (1,2] | x=2, y=1 | (1,2,3)
(3,2,1) | (1,2,3) | \{1,2,3\}
1,2 | 1 | 1,2,3 | 1.2 | 12
x=1, y=2 | x=2, y=1 | 2,1 | a=1, b=2
x>2 | x\ge2 | y>2 | x<2 | 2
\begin{pmatrix}1&2\\3&4\end{pmatrix} | \begin{pmatrix}1&3\\2&4\end{pmatrix} | (1,2,3,4)
east | seat | west
4:30\text{ p.m.} | 4:30\text{ a.m.} | 2:15\text{ p.m.}
\infty | -\infty | \frac{1}{0}
5 | 5\text{ bn} | 5\text{ B} | 5\text{万} | 5\text{ tens} | 5\text{ pi} | 5\text{ doubled} | 5\mathrm{a} | 5\mathbf{v} | \sin(0)=5 | \infty=5 | i=5 | 5\approx7
101 | 101\text{ in binary} | 101\text{ hex}
\pi | \pi^\circ
\{1,2\} | [1,2]
1000000000000000 | 1000000000000000.4
"""


@pytest.fixture(scope="module")
def grader():
    grader = Grader("bubblewrap")
    yield grader
    grader.release(grader)


def verdicts(grader, table):
    for line in table.strip().splitlines():
        reference, *answers = (part.strip() for part in line.split(" | "))
        yield from ((reference, answer, grader.equal("A problem.", reference, answer)) for answer in answers)


def test_the_usual_spellings_are_right(grader):
    assert [pair for *pair, right in verdicts(grader, RIGHT) if not right] == []


def test_another_value_is_wrong(grader):
    assert [pair for *pair, right in verdicts(grader, WRONG) if right] == []


@pytest.mark.parametrize(
    ("problem", "reference", "right", "wrong"),
    [
        ("Write 42 in base $8$.", "52_8", "52", "42"),
        ("Convert from base 3 to binary.", "101", "101_2", "101_3"),
        ("Write it to base 2 from base 10.", "1011_2", "1011", "11"),
        ("It takes 120 minutes. How many hours is that?", "2", r"2\text{ hours}", r"2\text{ minutes}"),
        ("The second train takes half an hour. How long?", "30", r"30\text{ minutes}", r"30\text{ million}"),
        ("Find the area, in square cm.", "5", r"5\text{ cm}^2", r"5\text{ cm}^3"),
        ("How many quarters are there?", "5", r"5\text{ quarters}", r"5\text{ halves}"),
        ("Solve for $x$.", "5", "x=5", "y=5"),
        ("Compute 1+1.", "5", "2+3=5", "1+1=5"),
        ("What is the % increase?", "25", r"25\%", r"2500\%"),
        ("Ten percent are red. What is the chance?", "0.25", r"25\%", r"0.25\%"),
        ("What percent is it?", "0.5", r"0.5\%", r"50\%"),
        ("A side is 2 feet. Find the area.", "4", r"4\text{ square feet}", r"4\text{ square inches}"),
        ("Given $2a=4$ and $b=3$, find $a + b$.", "5", "a+b=5", "2a=5"),
    ],
)
def test_the_problem_says_what_a_bare_number_means(grader, problem, reference, right, wrong):
    assert grader.equal(problem, reference, right)
    assert not grader.equal(problem, reference, wrong)


@pytest.mark.parametrize(
    "answer", ["(" * 400 + "1" + ")" * 400, "1" * 10**6, r"\frac{", "=", "_", ",", "«", "1:" * 400]
)
def test_a_monstrous_answer_is_wrong(grader, answer):
    assert not grader.equal("", "2", answer)


@needs_data
@pytest.mark.conformance
def test_the_samples_answers_differ_from_their_neighbours_and_survive_respacing(grader):
    rows = map(json.loads, (DATA / "math" / "test.jsonl").read_text().splitlines())
    answers = sorted({row["answer"] for row in rows})
    for answer in answers:
        assert grader.equal("", answer, rf"\displaystyle {answer}"), answer
        changed = re.sub(r"\d", lambda digit: str((int(digit[0]) + 1) % 10), answer, count=1)
        assert changed == answer or not grader.equal("", answer, changed), answer
    for one, other in itertools.pairwise(answers):
        assert grader.equal("", one, other) == grader.equal("", other, one), (one, other)
