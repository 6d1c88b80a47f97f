class Unique < ActiveRecord::Migration[6.1]
  def change
    add_index :orders, :code, unique: true
  end
end
