// Virtual calls, destructors, and an exception that unwinds through both.
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

struct Shape {
    virtual ~Shape() = default;
    virtual int area() const = 0;
};

struct Square : Shape {
    int side;
    explicit Square(int side) : side(side) {}
    int area() const override {
        if (side == 3)
            throw std::runtime_error("three");
        return side * side;
    }
};

int main() {
    std::map<std::string, std::unique_ptr<Shape>> shapes;
    for (int side = 0; side < 6; side++)
        shapes[std::to_string(side)] = std::make_unique<Square>(side);
    int total = 0;
    for (auto &entry : shapes) {
        try {
            total += entry.second->area();
        } catch (const std::exception &) {
            total += 100;
        }
    }
    return total != 146;
}
