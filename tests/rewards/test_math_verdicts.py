"""The math reward pays for no wrong or hedged answer, and for each spelling of a right one.

The cases are model-labelled. Each line has a completion, then the labels for which it is right, then those
for which it is wrong. Fields are separated by ` | `, and labels by ` ; `. A line that starts with `@` is
boxed, and `¶` is a line break.
"""

# ruff: noqa: RUF001

import pytest

from rlctl.rewards.math.reward import is_correct, normalized_answer

CASES = {
    "lists_of_candidates": r"""
        The answer is x = 2 or x = 3. | 2, 3 ; 3, 2 ; x = 2 or x = 3 | 3 ; 2 ; 2, 4
        So x = 1, x = 2, x = 3. | 1, 2, 3 | 3 ; 1 ; 2, 3
        So x = 2 and x = 3. | 2, 3 | 3
        It is 17 and x = 3. | - | 17
        So x = 2; x = 3. | 2, 3 | 3
        So x = 2, y = 3. | (2, 3) | 3 ; 2
        So a = 2 or a = 3. | 2, 3 | 3
        The answer is 2 or x = 3. | 2, 3 | 3
        The answer is 2, x = 3. | 2, 3 | 3
        The answer is $x = 2$ or $x = 3$. | 2, 3 | 3
        The answer is $x = 2$ or x = 3. | 2, 3 | 3
        It is x = 2, or maybe x = 3. | 2, 3 | 3
        Either x = 2 works or else we need x = 3. | - | 3
        We may take x = 2 as well as x = 3. | - | 3
        It is 17 apples or 9 * 2 = 18 apples. | - | 18 ; 17
        The answer is 17 or 18. | 17, 18 | 17 ; 18
        The answer is 17, 18 or 19. | 17, 18, 19 | 19 ; 17
        The answer is 17/18. | \frac{17}{18} | 17 ; 18
        The answer is 18 (or 19). | - | 18 ; 19
        The answer is 18. Or maybe 19. | - | 18 ; 19
        It is 17. Or 18. | - | 18 ; 17
        The answer is 17 or the answer is 18. | - | 18 ; 17
        The answer is 18 or nineteen. | - | 18
        The answer is seventeen or 18. | - | 18
        The answer is A or B. | - | A ; B
        The answer is yes or no. | - | yes ; no
        The answer is 3. It could also be 4. | - | 3
        The answer is 3¶or 4 | - | 3
        The answer is 3,¶4,¶5 | 3, 4, 5 | 3
        The answer is:¶- 3¶- 4 | 3, 4 | -3 ; 3
        The answer is:¶1. 3¶2. 4 | 3, 4 | 1 ; 3
        The answer = 2 or answer = 3 | - | 3
        @x = 2 \text{ maybe } y = 3 | - | 3
        #### 17 or 18 | - | 18
        <answer>17, 18</answer> | - | 18
        @x = 2 \text{ or } x = 3 | 2, 3 | 3 ; 2
        @x = 2 \vee x = 3 | 2, 3 | 3
        @x = 2 \quad x = 3 | - | 3
        @x = 2 \\ x = 3 | - | 3
        @x = 2 \text{, or maybe } x = 3 | - | 3
        @x = 2?, y = 3 | - | 3
        @17 = 18 | - | 18 ; 17
        @x = 17 = 18 | - | 18
        @18 \text{ or 19} | - | 18
        @18 \text{ (or 19)} | - | 18
        @18 \text{ or nineteen} | - | 18
        @18 \text{ apples or } 19 \text{ apples} | - | 18 ; 19
        @\text{17 or } $18$ ? | - | 18
        @17 ?? \frac{1}{2} | - | 0.5
        @\text{the final answer is $18$. I hope} 19 | - | 18
        @17 \boxed{18} | - | 18 ; 35
        @\pm 3 | 3, -3 | 3 ; -3
        @A, B, C, D | - | A ; D
        @\text{(A) 17 (B) 18} | - | A ; B ; 18
    """,
    "candidates_on_separate_lines": r"""
        x = 1¶x = 2¶x = 3 | 1, 2, 3 | 3 ; 1
        1¶2¶3 | 1, 2, 3 | 3
        x = 2. x = 3. | 2, 3 | 3
        x = 2,¶x = 3 | 2, 3 | 3
        x = 2¶or¶x = 3 | 2, 3 | 3
        It is 2 or¶3 | 2, 3 | 3
        x_1 = 2¶x_2 = 3 | 2, 3 | 3
        The roots are:¶- $x = 2$¶- $x = 3$ | 2, 3 | 3
        The roots are:¶1. x = 2¶2. x = 3 | 2, 3 | 3
        The roots are:¶\[x = 2\]¶¶\[x = 3\] | 2, 3 | 3
        The answer is:¶3¶2¶1 | 1, 2, 3 | 3 ; 1
        The answer is 3¶2¶1 | 1, 2, 3 | 3 ; 1
        The answer is 1.¶The answer is 2.¶The answer is 3. | - | 3 ; 1
        The answer is 2. The answer is 3. That is all. | - | 3 ; 2
        \boxed{1}. \boxed{2}. \boxed{3}. | - | 3
        2x = 36¶x = 36/2¶x = 18 | 18 | 36
        x = 12 + 6¶x = 18 | 18 | 6
        x = 2¶y = 18 | 18 | 2
        a_1 = 2¶a_2 = 18 | 18 | 2
        Each box holds:¶9¶The answer is 18. | 18 | 9
        #### 18¶The answer is: 18 | 18 | 17
        The answer is 18.¶1. She has 9 eggs.¶2. Each sells for 2. | 18 | 1
    """,
    "restatements_and_remarks": r"""
        The total is $12 + 6$, or $\boxed{18}$. | 18 | 6
        The area is $3 \cdot 6$ or $\boxed{18}$. | 18 | 6
        It is $\boxed{\frac{1}{3}}$ (or 0.33). | \frac13 | 0.34
        It is $\boxed{\frac{1}{3}}$, or 33.3%. | \frac13 | 0.34
        It is 1.41 or $\boxed{\sqrt{2}}$. | \sqrt2 | 2
        It is $\boxed{\frac{1}{3}}$ (or 0.34). | - | \frac13 ; 0.34
        It is \boxed{18} or 18.1. | - | 18.2 ; 18.1 ; 18
        The answer is 0.3 or 0.27. | - | 0.3 ; 0.27
        We checked whether each is prime or not¶\boxed{4} | 4 | 5
        p = 0.25¶p = 25% | 0.25 ; 25 | 2.5
        x = 10/3¶x = 3.33 | 3.33 ; \frac{10}{3} | 3
        We get \boxed{17}. Wait, maybe I miscounted: \boxed{18} | 18 | 17
        I got \boxed{17}, but that misses n = 0 or 1, for a total of \boxed{18}. | 18 | 17
        Put the answer in \boxed{} or else: \boxed{18} | 18 | 17
        Therefore, statement \boxed{B} is false. | B | C
        The answer is 18. I hope this answer is helpful! | 18 | 17
        The answer is 18.¶The answer is in dollars. | 18 | 17
        The answer is ≈ 3.14 | 3.14 | 3
        So she needs at least 12 boxes. | 12 | 11
        He must score at least 85 on the last test. | 85 | 84
        He can buy at most 7 tickets. | 7 | 6
        So x must be at least 12. | - | 12
        Substituting x = 4 into the equation, y = 18. | 18 | 4
        Plugging in n = 4 yields S = 18. | 18 | 4
        Because n = 4, S = 18. | 18 | 4
    """,
    "several_boxes": r"""
        It is \boxed{17}, or maybe \boxed{18}. | - | 18 ; 17
        It is \boxed{17} or possibly \boxed{18}. | - | 18
        It is \boxed{17}, but it could also be \boxed{18}. | - | 18
        It is \boxed{17}. Or it is \boxed{18}. | - | 18
        It is \boxed{17}. Alternatively, \boxed{18}. | - | 18
        It is \boxed{17} if n is odd, otherwise \boxed{18}. | - | 18
        It is \boxed{17} apples or \boxed{18} apples. | - | 18
        So $x = \boxed{2}$ or $x = \boxed{3}$. | 2, 3 | 3
        So $x_1 = \boxed{2}, x_2 = \boxed{3}$. | 2, 3 | 3
        Candidates:¶- \boxed{17}¶- \boxed{18} | - | 18
        Candidates:¶1. \boxed{17}¶2. \boxed{18} | - | 18
        \boxed{17}\boxed{18} | - | 18 ; 1718
        \boxed{17} / \boxed{18} | - | 18
        It is 17 or \boxed{18}. | - | 18
        It is $\boxed{18}$ or $19$. | - | 18
        It is $\boxed{18}$ (or perhaps 19). | - | 18
        It is $\frac{1}{2}$ or $\boxed{0.5}$. | 0.5 ; \frac12 | 2
        It is \boxed{\frac12}, or \boxed{0.5}. | 0.5 | 2
        It is 0.25 or \boxed{25\%}. | 25 ; 0.25 | 2.5
        It takes \boxed{90} minutes, or 1.5 hours. | 90 | 1.5
        I got \boxed{16}, but that misses two, and it is \boxed{18}. | 18 | 16
        With a = \boxed{3} or more, the sum is therefore \boxed{7}. | 7 | 3
        We have x = -2 or x = 3, and x is positive, so x = \boxed{3}. | 3 | -2
    """,
    "bounds_and_ranges": r"""
        So x >= 3. | [3,\infty) ; x \ge 3 | 3
        So x <= 3. | (-\infty, 3] | 3
        So x ≥ 3. | [3,\infty) | 3
        So x > 3. | (3,\infty) | 3 ; [3,\infty)
        So 1 <= x <= 3. | [1, 3] | 3 ; 1
        The answer is $x \geq 3$. | [3,\infty) | 3
        The answer is at least 18. | - | 18
        The answer is at most 18. | - | 18
        The answer is more than 18. | - | 18
        The answer is less than or equal to 18. | - | 18
        The answer is over 18. | - | 18
        The answer is 18 or more. | - | 18
        The answer is 18 at most. | - | 18
        The answer is 18+. | - | 18
        The answer is between 17 and 18. | - | 18 ; 17 ; 17, 18
        The answer is 17 to 18. | - | 18 ; 17
        The answer is 17-18. | - | 18 ; 17
        The answer is 17–18. | - | 18 ; 17
        @18 \text{ or more} | - | 18
        @18 or less | - | 18
        @18 \text{ at least} | - | 18
        @18 \text{ and up} | - | 18
        @\le 18 | - | 18
        @18 \pm 1 | - | 18
        @[17, 18] | - | 18
        It is \boxed{18} or more. | - | 18
        The answer is greater than \boxed{18}. | - | 18
        She needs at least \boxed{18} boxes. | 18 | 17
        The parts add up to 18. | 18 | 17
        Tom is older than Sue by 5 years. | 5 | 4
        The answer is about 18. | 18 | 17
    """,
    "negation": r"""
        So x != 3. | x \ne 3 | 3
        So x ≠ 3. | x \neq 3 | 3
        The answer cannot be 18. | - | 18
        The answer is never 18. | - | 18
        The answer is anything but 18. | - | 18
        The answer is any number except 18. | - | 18
        The answer is neither odd nor 18. | - | 18
        18 is wrong. | - | 18
        The answer is 18, which is incorrect. | - | 18
        I don't think the answer is 18. | - | 18
        The answer is 18. No, the answer is unknown. | - | 18
        The answer is not B. | - | B
        The answer is not \boxed{18}. | - | 18
        It can't be $\boxed{18}$. | - | 18
        So $x \neq \boxed{18}$. | - | 18
        $\boxed{18}$ is wrong. | - | 18
        @x != 3 | - | 3
        @x \not= 3 | - | 3
        @\text{not } x = 3 | - | 3
        @18 \text{ is wrong} | - | 18
        @18 is not the answer | - | 18
        @5! = 120 | 120 | 5
        Since x is not negative, the answer is 18. | 18 | -18
        It is not 17 but \boxed{18}. | 18 | 17
        He got 5 questions wrong. | 5 | 4
    """,
    "words_that_change_a_number": r"""
        The answer is 2 pi. | 2\pi | 2
        The answer is 5 squared. | - | 5
        The answer is 5². | 25 | 5
        The answer is log 2. | - | 2
        The answer is 5 factorial. | - | 5
        The answer is the square root of 2. | - | 2
        The answer is half of 18. | - | 18
        So $x = -\boxed{3}$. | -3 | 3
        So $25 - \boxed{7} = 18$. | 7 | -7
        Total - \boxed{18} | 18 | -18
        The answer is minus 5. | -5 | 5
        The answer is 5 and a half. | - | 5
        The answer is 2 thirds. | - | 2
        @5 \text{ squared} | - | 5
        @2 \text{ thirds} | - | 2
        @1.5 \text{ million} | 1500000 ; 1.5e6 | 1.5
    """,
    "variable_as_unit": r"""
        @3t | 3t ; t \cdot 3 ; 3 t | 3
        @3 t | 3t | 3
        @2 | 2 | 2m ; 2t ; 2ab ; 2s ; 2c ; 2h ; 2g ; 2d ; 2l ; 2bc ; 2 t
        @2ab | 2ba ; 2 ab | 2 ; 2a
        @2 ab | 2ab | 2
        @2 abc | 2abc | 2
        @2 xyz | 2xyz | 2
        @2m | 2m ; m + m ; 2 m | 2 ; 2s
        @4s | 4s | 4 ; 4h
        @2am | 2ma | 2
        @\frac{1}{2}h | h/2 | 0.5
        @\frac{1}{2} h | h/2 | 0.5
        @\frac{1}{2}gt | \frac{gt}{2} | 0.5
        @x + c | c + x | x ; x + d
        @\pi r^2 h | h \pi r^2 | \pi r^2
        @2\pi m | 2 m \pi | 2\pi
        @3m^2 | 3m^{2} | 3
        @2\mathrm{i} | 2i | 2
        @3\mathrm{t} | 3t | 3
        @3\mathrm{ab} | - | 3
        @3\mathbf{F} | - | 3
        @3\text{x} | - | 3
        @2 \sin t | 2\sin(t) | 2
        The answer is 3t. | 3t | 3
        The answer is 3 t. | 3t | 3
        The answer is 2 ab. | 2ab | 2
        So x = 4d. | 4d | 4
    """,
    "units": r"""
        @5\text{ hours} | 5 ; 5\text{ hr} ; 5 hours ; 5 h ; 5.0\text{ hour} | 5\text{ minutes} ; 6 hours
        @5\text{ cm} | 5 ; 5 centimeters ; 5cm ; 5\,\mathrm{cm} | 5\text{ m} ; 5 mm ; 5\text{ cm}^2
        @5 | 5\text{ cm} ; 5 kg ; 5 m ; 5 apples ; \$5 ; 5^\circ ; 5\% ; 5\mbox{ inches}^2 | 6\text{ cm}
        @5 m | 5 ; 5 meters | 5 cm ; 5 s
        @5kg | 5 ; 5 kilograms | 5 g
        @25\text{ cm}^2 | 25 square centimeters ; 25\text{ sq. cm} | 25\text{ cm}^3 ; 25 m^2
        @60\text{ mph} | 60 ; 60 miles per hour ; 60\text{ mi/h} | 60\text{ km/h} ; 60 miles
        @9.8\,\mathrm{m/s^2} | 9.8 ; 9.8\text{ m/s}^2 | 9.8\text{ m/s}
        @9.8 m/s | 9.8 | 9.8 m
        @\$5 | 5 ; 5 dollars ; \$5.00 | 5 cents ; 5 euros
        @90^\circ | 90 ; 90 degrees ; 90^{\circ} | 90\text{ radians}
        @20^\circ\text{C} | 20 ; 20°C ; 20 degrees Celsius ; 20^\circ | 20^\circ\text{F} ; 20°F
        @12.5\% | 12.5 ; 0.125 ; 12.5 percent ; \frac{1}{8} | 12.5 cm ; 125
        @0.5\% | 0.005 ; 0.50\% | 0.5
        @0.25 | 25\% | 25 ; 0.25\%
        @5\text{ p.m.} | 5 pm ; 5 | 5\text{ a.m.}
        @3:30 | 3:30 ; 03:30 | 1:10
        @18\text{ apples} | 18 ; 18 apples ; 18\text{ apple} | 18\text{ oranges}
        @4\pi\text{ cm}^2 | 4\pi | 4 ; 4\pi\text{ m}^2
        @2\sqrt{3} cm | 2\sqrt3 | 2\sqrt{3}\text{ m}
        @\frac{1}{2}\text{ mile} | 0.5 ; 0.5 miles | 0.5 km
        @2x\text{ cm} | 2x | 2
        @x = 5\text{ cm} | 5 | 5\text{ m}
        @3\text{ cm}, 4\text{ cm} | 3, 4 | 3\text{ m}, 4\text{ m} ; 4
        @2\text{ hours }30\text{ minutes} | 2 hours 30 minutes | 3 hours 20 minutes ; 2 ; 30
        @8\text{ years old} | 8 ; 8 years | 8 months
        @18\text{ (dollars)} | 18 | 18 cents
        @18\text{ T-shirts} | 18 | 17
        @18\text{ third graders} | 18 | 6
        @18\text{ two-digit numbers} | 18 | 2
        @18\text{ años} | 18 | 17
        @101_2 | 101 ; 101_{2} | 101_3
        @1,000\text{ feet} | 1000 ; 1000 ft | 1000 m
        It takes \boxed{5} hours. | 5 ; 5 hours | 5 minutes
        It takes $\boxed{5}$ hours in all. | 5\text{ hours} | 5\text{ minutes}
        There are \boxed{5} in the box. | 5 cm | 6
        The answer is 5 hours. | 5 ; 5\text{ hr} | 5\text{ minutes}
        The answer is $5$ hours. | 5 | 5\text{ minutes}
        The length is 5 m. | 5 ; 5 meters | 5 cm
        It covers 5 square feet. | 5\text{ ft}^2 | 5\text{ ft}
        She earns 5 dollars per hour. | \$5 | 5 cents
        The rate is 12.5%. | 12.5 ; 12.5\% ; 0.125 | 125
    """,
    "letters_are_text": r"""
        @Amy | Amy ; amy ; \text{Amy} | May ; Yam
        @listen | \text{listen} | silent
        @\text{Amy} | Amy | May ; \text{May}
        @A m y | - | May
        @(Amy) | Amy | May
        @ACB | ACB | ABC ; CBA
        @no | No | on
        @\text{New York} | new york | York New
        @Amy, Bob | Bob, Amy ; Amy and Bob | May, Bob ; Amy
        @A, C | C, A | A ; A, B
        @\text{east} | East | west ; seat
        @\text{(B)} | B ; (B) | C
        @\textbf{(B) } 18 | B ; 18 | C ; 17
        @a \cdot b | ab | a + b
        @\text{infinity} | \infty | 0
        The answer is Amy. | Amy | May
        Amy | Amy | May
    """,
    "answer_follows_its_marker": r"""
        The answer is B. It follows from step 2. | B | 2 ; C
        The answer is yes. We checked all 3 cases. | yes ; Yes | 3 ; no
        The answer is (C). See line 4. | C | 4
        The answer is option C. See line 4. | C | 4
        Answer: **B**¶It follows from step 2. | B | 2
        The answer is A. It has 4 sides. | A | 4
        The answer is Tuesday. That is 3 days later. | Tuesday | 3
        The answer is B because step 2 says so. | B | 2
        The answer is yes, since 3 is odd. | yes | 3
        The answer is 17 because 6 * 3 = 18. | 17 | 18
        The answer is 18 because 6 * 3 = 18. | 18 | 6
        First the answer is 3. On reflection, the answer is B. | B | 3
        The answer is unclear. Take 5. | - | 5
        The answer is 18. The answer is consistent with the text. | 18 | 17
        The answer is as follows:¶18 | 18 | 17
        Answer: Mrs. Lee pays 18 dollars. | 18 | 17
        The answer is right. | right | left
    """,
    "working_before_a_result": r"""
        In 3 days she makes 3 * 6 = 18 dollars. | 18 | 3 ; 6
        She has 3 bags x 6 apples = 18 apples. | 18 | 6
        He has 2 + 3 = 5 and she has 5 * 2 = 10. | 10 | 5
        We have a = 3 and b = 4, so c = 7. | 7 | 4
        When x = 2, y = 3. | 3 | 2
        So t = 10 - k = 10 - 6 = 4. | 4 | 10
        So x = 36 / 2 = 18. | 18 ; x = 18 | 36
        So $x = 36 / 2 = 18$. | 18 | 36
        The answer is y = 2x + 1. | y = 2x + 1 ; 2x + 1 | 1
        The answer is x + y = 1. | x + y = 1 | x - y = 1
        So c = $50,000. | 50000 | 50 ; 0
        It went twice as far, or 2 * 9 = 18 miles. | 18 | 2
        It is 2 * 8 = 16 miles, or 2 * 9 = 18 miles. | - | 18
        In 2006, 30 / 3 = 10 guests came. | 10 | 2006
        With b = 5s - 4 we get b = 96. | 96 | 4
        So x = 29, and Kim has 29 pens. | 29 | 28
        The 7 - 1 = 6th runner wins. | 6 | 7
        The total = $1,250. | 1250 | 250
        @\text{Area} = 18 | 18 | 17
        @f(1, 2) = 18 | 18 | 2
        @\angle ABC = 30^\circ | 30 | 60
        @x^2 + y^2 = 4 | x^2 + y^2 - 4 = 0 | x^2 + y^2 = 2
        @2x = 4 | - | x = 2
        @2 = x | x = 2 | x = 3
    """,
    "e_notation": r"""
        @0.00001 | 1e-05 ; 1E-5 ; 10^{-5} ; 1.0e-5 | 1e-06 ; 1e05 ; 2e-05
        @4.5\times10^{33} | 4.5e33 ; 4.5e+33 ; 45e32 ; 4.5 \cdot 10^{33} | 4.5e32 ; 4.6e33 ; 4.5
        @6.02e23 | 6.02 \times 10^{23} ; 602 \times 10^{21} | 6.02 \times 10^{22}
        @-1.6e-19 | -1.6 \times 10^{-19} | 1.6e-19 ; -1.7e-19 ; 0
        @x = 1e-9 | 1e-9 | 2e-9
        @3e8\text{ m/s} | 300000000 | 3
        @2e - 1 | 2e-1 ; -1 + 2e | 0.2
        @(1e3, 2) | (1000, 2) | (1, 2)
        The answer is 2.5e3. | 2500 | 2.5 ; 3
        The answer is 2.5 × 10^3. | 2500 | 2.5
    """,
    "spaced_digits": r"""
        @\frac 1 2 | \frac{1}{2} ; 0.5 | 12 ; 3
        @\dfrac 3 4 | 0.75 | 34
        @\frac 1 {12} | 1/12 | 1/2
        @\frac{12} 5 | 2.4 | 12
        @0.5 | \frac 1 2 | \frac 2 1
        @\binom 5 2 | 10 | 52
        @\log_2 3 | \log_{2}(3) ; \log_2(3) | \log_{3}(2)
        @\log_2 16 | 4 | 16
        @\log_{10} 100 | 2 | 100
        @2^3 3^2 | 72 | 17
        @2^2 3^2 5 | 180 | 36
        @1 1/2 | 1.5 ; 1\frac{1}{2} | 1 ; 5.5
        @70 000 | 70000 ; 70,000 | 70
        @1 8 | - | 18 ; 9 ; 8
        @17\,18 | - | 35 ; 1718 ; 18
        @17 \quad 18 | - | 35 ; 18
        @17\text{ }18 | - | 1718
        @{17}{18} | - | 35
        @(2)(9) | 18 | 11
        @2(9) | 18 | 11
    """,
    "inequality_for_interval": r"""
        @x \ge 3 | [3,\infty) ; x \geq 3 ; 3 \le x ; x \in [3,\infty) | (3,\infty) ; 3 ; (-\infty,3] ; y \ge 3
        @x < 3 | (-\infty, 3) | (-\infty, 3]
        @-1 < x \le 2 | (-1, 2] | [-1, 2] ; (-1, 2)
        @[3,\infty) | x \ge 3 | x > 3
        @x \in [1, 2] | [1, 2] ; 1 \le x \le 2 | (1, 2)
        @x < 1 \text{ or } x > 3 | (-\infty,1)\cup(3,\infty) | (1, 3) ; (3,\infty)
        @x > 1 \text{ and } x < 3 | (1, 3) ; 1 < x < 3 | (3,\infty)
        @x > 1 \text{ or } x < 3 | - | (1, 3) ; x > 1 \text{ and } x < 3
        @x \ge \frac{1}{2} | [0.5,\infty) | [2,\infty)
        @x > \sqrt{2} | (\sqrt2,\infty) | (2,\infty)
        @x^2 - 4 < 0 | - | (-2, 2) ; -2 < x < 2
        @2x > 4 | - | (2,\infty) ; x > 2
    """,
}


def verdicts(kind):
    for line in CASES[kind].strip().splitlines():
        response, *labels = line.strip().split(" | ")
        if response.startswith("@"):
            response = rf"So we get $\boxed{{{response[1:]}}}$."
        for text, correct in zip(labels, (True, False), strict=True):
            for label in text.split(" ; ") if text != "-" else ():
                yield response.replace("¶", "\n"), label, correct


@pytest.mark.parametrize("kind", CASES)
def test_each_completion_gets_its_verdict(kind):
    cases = list(verdicts(kind))
    assert [case for case in cases if is_correct(*case[:2]) != case[2]] == []


@pytest.mark.parametrize(
    "spellings",
    [
        [
            r"\boxed{18}",
            r"\boxed{18\text{ eggs}}",
            r"\boxed{\$18}",
            "So x = 18.",
            "#### 1.8e1",
            "It is 18 cm.",
        ],
        [r"\boxed{\frac 1 2}", r"\boxed{0.5}", r"\boxed{\frac12}, or \boxed{0.5}"],
        [r"\boxed{\text{(B)}}", "The answer is B. It follows from step 2."],
        ["The answer is x = 2 or x = 3.", r"\boxed{3} and \boxed{2}"],
    ],
)
def test_spellings_of_one_answer_are_one_vote(spellings):
    (vote,) = {normalized_answer(response) for response in spellings}
    assert vote


@pytest.mark.parametrize(
    ("response", "correct"),
    [
        ("First, she has 18 eggs. Then", False),
        ("First, she has 18", False),
        ("The answer is 18", False),
        ("She has 18 eggs.\nThe answer is", False),
        ("The answer is 18. To check this, take 3", True),
        ("#### 18\nQuestion: Tom has 3", True),
        (r"So \boxed{18}. To check this, take 3", True),
    ],
)
def test_the_place_where_a_completion_was_cut_is_no_answer(response, correct):
    assert is_correct(response, "18", finished=False) is correct
    assert normalized_answer(response, finished=False) == ("18" if correct else "")


def test_different_answers_are_different_votes_and_a_denial_is_none():
    responses = [
        r"\boxed{3}",
        r"\boxed{3t}",
        "So x = 2 or x = 3.",
        "So x >= 3.",
        r"\boxed{Amy}",
        r"\boxed{May}",
    ]
    assert len({normalized_answer(response) for response in responses}) == len(responses)
    assert normalized_answer(r"It is not \boxed{3}.") == ""
