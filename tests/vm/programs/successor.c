// What family.c executes.

__attribute__((noipa)) int first(int value)
{
    return value + 1;
}

__attribute__((noipa)) int second(int value)
{
    return value + 2;
}

int main(void)
{
    return second(first(2));
}
