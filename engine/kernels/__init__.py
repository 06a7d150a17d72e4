"""Operations whose result for one row does not depend on the other rows."""
